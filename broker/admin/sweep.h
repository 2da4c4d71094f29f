// Judges the connections that a sandbox has by a changed policy, and ends those that it refuses.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "broker/rdma/objects/reach.h"
#include "broker/state/change_plan.h"
#include "control/connection.h"

namespace rdmashim::broker {

struct Sweep {
  struct Options {
    bool is_dry_run;
    bool ends;  // false for a dry run, and with --keep
    bool is_cut_of_some_peers;
    absl::FunctionRef<void(policy::Key rule)> before_ending;  // each connection
  };

  static Sweep Run(Resources& resources, const ChangePlan& plan, const ContextFiles& files,
                   Options options);

  std::vector<control::Connection> refused{};  // with `ends`, those that have been ended
  std::set<std::string> not_taken_back{};      // each says what, and the remedy
};

// Moves a QP to the error state, under its handle's lock. `fd` is a file of its context, or null.
Result EndQp(QpTable& table, const SharedFd& fd, uint32_t handle, Qp qp);

}  // namespace rdmashim::broker
