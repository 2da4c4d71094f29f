// The broker of a job's steps on one node. The prolog starts it, and the epilog stops it.
#pragma once

#include <sys/types.h>

#include <string>

#include "absl/status/status.h"
#include "base/json.h"
#include "base/unique_fd.h"
#include "confine/device_program.h"
#include "policy/policy_file.h"

namespace rdmashim::slurm {

struct Job {
  std::string folder;
  std::string cgroup;  // the broker's own
  Json owner;
  uid_t user;
  policy::PolicyFiles policy;
  confine::JobCgroups cgroups;
};

// Returns once it serves. `lock` is on the job's folder.
absl::Status StartJobDaemon(const Job& job, UniqueFd lock);

}  // namespace rdmashim::slurm
