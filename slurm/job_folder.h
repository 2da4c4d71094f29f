// A job's state folder, through which its tasks find its broker.
#pragma once

namespace rdmashim::slurm {

// The job's id follows.
inline constexpr const char* kJobFolder = "/run/rdmashim/job-";
// Has the reason, if the broker could not start.
inline constexpr const char* kJobError = "/error";
// A link to the cgroup that holds the job's steps, which need not have its id in it.
inline constexpr const char* kJobCgroup = "/cgroup";

}  // namespace rdmashim::slurm
