// `rdmashim slurm`, which does for the plug-in and the PAM module what needs more than libc.
#pragma once

#include <string>
#include <vector>

namespace rdmashim::slurm {

// Returns the exit status. The words are one of:
//
//   prolog JOB NAME=VALUE...  starts the job's broker, or leaves the reason why not for its tasks
//   guard                     sets the node's guard
//   filter                    prints the Confinement of a process that has no broker
//   login UID                 prints a Login for the caller
//   epilog JOB                stops the broker, and removes all trace of it
int Perform(const std::vector<std::string>& words);

}  // namespace rdmashim::slurm
