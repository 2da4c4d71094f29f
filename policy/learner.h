// Turns the needs of a run into the tightest policy that allows them.
#pragma once

#include <map>
#include <set>
#include <string>

#include "policy/need.h"
#include "policy/policy.h"

namespace rdmashim::policy {

class Learner {
 public:
  void Add(const Need& need);

  // A commented policy file.
  [[nodiscard]] std::string Write() const;

 private:
  [[nodiscard]] std::string Table(const std::string& name) const;
  [[nodiscard]] std::string List(Rule rule) const;

  std::map<Rule, std::set<std::string>> values_;
  std::set<std::string> devices_opened_;
  Limits peaks_;
};

}  // namespace rdmashim::policy
