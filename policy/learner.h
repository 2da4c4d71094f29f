// Turns the needs of a run into the tightest policy that allows them.
#pragma once

#include <array>
#include <set>
#include <string>

#include "policy/need.h"

namespace rdmashim::policy {

class Learner {
 public:
  void Add(const Need& need);

  // A commented policy file.
  [[nodiscard]] std::string Write() const;

 private:
  [[nodiscard]] std::string ValueText(const KeyRow& row) const;

  struct Seen {
    std::set<std::string> used;
    std::set<std::string> probed;
    uint64_t peak = 0;
  };
  std::array<Seen, kKeyCount> seen_;
};

}  // namespace rdmashim::policy
