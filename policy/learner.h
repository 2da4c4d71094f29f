// Turns the needs of a run into the tightest policy that allows them.
#pragma once

#include <array>
#include <map>
#include <set>
#include <string>

#include "policy/need.h"

namespace rdmashim::policy {

class Learner {
 public:
  void Add(const Need& need);
  // Turns one need that was added into a probe, as what it made has gone unused.
  void Withdraw(Need need);

  // A commented policy file.
  [[nodiscard]] std::string Write() const;

 private:
  [[nodiscard]] std::string ValueText(const KeyRow& row) const;

  struct Seen {
    std::map<std::string, uint64_t> used;  // how often
    std::set<std::string> probed;
    uint64_t peak = 0;
  };
  std::array<Seen, kKeyCount> seen_;
};

}  // namespace rdmashim::policy
