// Judges the connections that a sandbox has by a changed policy, and ends those that it refuses.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "audit/connection.h"
#include "broker/change_plan.h"
#include "broker/connections/reach.h"

namespace rdmashim::broker {

struct Sweep {
  struct Options {
    bool ends;  // false for a dry run, and with --keep
    bool is_cut_of_some_peers;
  };

  static Sweep Run(Common& common, const ChangePlan& plan, const ContextFiles& files,
                   Options options);

  std::vector<audit::Connection> refused{};  // with `ends`, those that have been ended
  std::set<std::string> not_taken_back{};    // each says what, and the remedy
};

}  // namespace rdmashim::broker
