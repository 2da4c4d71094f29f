// What every broker does to its own process.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

#include "absl/status/statusor.h"
#include "base/unique_fd.h"

namespace rdmashim {

void PointAtNull(int fd);

// A program may have been started with stdin, stdout or stderr closed. The broker's own files must
// not land there, so this comes before the first is opened.
void FillStandardFds();
// The same for a broker that has inherited its channel, which may be there already.
UniqueFd TakeOverStandardFds(UniqueFd channel);

// Those above stderr.
std::vector<int> OpenFdsBut(std::initializer_list<int> kept);

// Lets go of these fds, stdin, stdout and the working folder, so that the starter's pipes end when
// it does, and its folder can be unmounted.
void Detach(const std::vector<int>& inherited);

// Forks, and returns the parent's id in the child. The parent, which `ps` shows as rdmashim-minder,
// stays only to send the child SIGCONT, or one SIGSTOP would hang every command of the job. If the
// child is killed, the parent calls `clean_up`.
absl::StatusOr<pid_t> ForkUnderResumingParent(void (*clean_up)());

// The broker inherits the program's resource limits, and takes what the program could have.
void RaiseLimits();

// The broker also inherits the program's cores and priority. A program that spins on its one core
// would starve it, so it takes every core of its cpuset and, in real time, the next priority up.
void AvoidStarving();

// Before any thread starts: threads must share the very credentials that open the nodes.
absl::Status Harden(uint64_t dropped_capabilities);

}  // namespace rdmashim
