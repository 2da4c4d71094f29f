// What every broker does to its own process.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "absl/status/status.h"
#include "base/unique_fd.h"

namespace rdmashim {

void PointAtNull(int fd);

// A program may have been started with stdin, stdout or stderr closed. The broker's own files must
// not land there, so this comes before the first is opened.
void FillStandardFds();
// The same for a broker that has inherited its channel, which may be there already.
UniqueFd TakeOverStandardFds(UniqueFd channel);

// Lets go of all that came from the program but stderr, so that its pipes end when it does, its
// folder can be unmounted, and its terminal's signals stay its own.
//
// A new session is also a new autogroup to the scheduler, and switching between two of those makes
// each command dearer. So that is only for leaving an engine's session.
enum class Leave : uint8_t { kProcessGroup, kSession };
void Detach(Leave what, std::initializer_list<int> kept);

// Forks, and returns in the child. The parent, which `ps` shows as rdmashim-minder, stays only to
// send it SIGCONT when it is stopped. Otherwise one SIGSTOP would hang every command of the job.
// If it is killed, the parent calls `clean_up`.
void ForkUnderResumingParent(void (*clean_up)() = nullptr);

// The broker inherits the program's resource limits, and takes what the program could have.
void RaiseLimits();

// The broker also inherits the program's cores and priority. A program that spins on its one core
// would starve it, so it takes every core of its cpuset and, in real time, the next priority up.
void AvoidStarving();

// Before any thread starts: threads must share the very credentials that open the nodes.
absl::Status Harden(uint64_t dropped_capabilities);

}  // namespace rdmashim
