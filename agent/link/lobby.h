// Bounds the connections of those who have proved nothing. A newcomer is never turned away: the
// oldest of the address with the most goes instead. So nobody can keep others out by holding
// connections open.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

namespace rdmashim::agent {

template <typename Connection>
class Lobby {
 public:
  Lobby(size_t most, size_t most_of_one_address) : most_(most), of_one_(most_of_one_address) {}

  // Returns one that has left to make room, and is to be closed, or null.
  Connection* Enter(const std::string& address, Connection* connection) {
    Connection* oldest = nullptr;
    auto line = lines_.find(address);
    const bool has_its_share = line != lines_.end() && line->second.size() >= of_one_;
    if (has_its_share || size_ >= most_) {
      if (!has_its_share)
        line = std::ranges::max_element(lines_, {}, [](auto& one) { return one.second.size(); });
      oldest = line->second.front();
      Leave(line->first, oldest);
    }
    lines_[address].push_back(connection);
    ++size_;
    return oldest;
  }

  // Does nothing if it is not there.
  void Leave(const std::string& address, Connection* connection) {
    const auto line = lines_.find(address);
    if (line == lines_.end()) return;
    size_ -= std::erase(line->second, connection);
    if (line->second.empty()) lines_.erase(line);
  }

 private:
  size_t most_;
  size_t of_one_;
  size_t size_ = 0;
  std::map<std::string, std::vector<Connection*>> lines_;  // oldest first
};

}  // namespace rdmashim::agent
