// Puts a task or a login in its job's sandbox. The SPANK plug-in and the PAM module both do it with
// this code, which needs only libc.
#pragma once

#include <cstdint>
#include <span>

#include "base/text.h"
#include "base/unique_fd.h"
#include "control/join.h"

namespace rdmashim::slurm {

// What `rdmashim slurm login` prints.
struct Login {
  uint32_t job;                       // 0 if it is in none
  protocol::Confinement confinement;  // for that case; empty if the user is exempt
};

// Runs `rdmashim slurm` with these words, and waits. It must fill `output`, unless that is empty.
bool RunCommand(std::span<const char* const> words, std::span<std::byte> output = {});

// Sends kJoin, and returns the link. If the broker refuses or is not there, the link is empty, and
// `offer` has the filter of a process without a broker, unless that cannot be had either.
UniqueFd AskBroker(uint32_t job, const char* policy, control::Offer& offer, Text& error);

// Installs the filter with its listener closed, so that every call which it traps fails.
bool ConfineWithoutBroker(const protocol::Confinement& confinement);

class Task {
 public:
  // As root, which needs no no_new_privs for a filter, so setuid programs keep working. If the task
  // cannot join, it is confined without devices and Begin says why. False: it is not confined.
  [[nodiscard]] bool Confine(uint32_t job, const char* policy);

  // Once it is in its cgroup. False: it must not run, and error() says why.
  [[nodiscard]] bool Begin();

  [[nodiscard]] const char* error() const { return error_.c_str(); }

  // Adds the shim to a value of LD_PRELOAD. Returns false if there is no room.
  [[nodiscard]] bool AddShim(std::span<char> preload) const;

 private:
  int broker_ = -1;  // no UniqueFd, as a static Task must have no destructor to run in a child
  control::Offer offer_{};
  Text error_{};
};

}  // namespace rdmashim::slurm
