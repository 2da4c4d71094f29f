// Puts a task or a login in its job's sandbox. The SPANK plug-in and the PAM module both do it with
// this code, which needs only libc.
#pragma once

#include <cstdint>
#include <span>

#include "base/text.h"
#include "base/unique_fd.h"
#include "slurm/messages.h"

namespace rdmashim::slurm {

// Runs `rdmashim slurm` with these words, and waits. It must fill `output`, unless that is empty.
bool RunCommand(std::span<const char* const> words, std::span<std::byte> output = {});

// For a process that has no broker to ask.
bool FindConfinementWithoutBroker(protocol::Confinement& confinement);

// Installs the filter with its listener closed, so that every call which it traps fails.
bool ConfineWithoutBroker(const protocol::Confinement& confinement);

class Task {
 public:
  // As root, which needs no no_new_privs for a filter, so setuid programs keep working. If the task
  // cannot join, it is confined without devices and Begin says why. False: it is not confined.
  [[nodiscard]] bool Confine(uint32_t job, const char* policy);

  // Once it is in its cgroup. False: it must not run, and error() says why.
  [[nodiscard]] bool Begin();

  [[nodiscard]] const char* error() const { return answer_.error.data(); }

  // Adds the shim to a value of LD_PRELOAD. Returns false if there is no room.
  [[nodiscard]] bool AddShim(std::span<char> preload) const;

 private:
  void SetError(const char* text);

  int broker_ = -1;  // no UniqueFd, as a static Task must have no destructor to run in a child
  Answer answer_;
};

}  // namespace rdmashim::slurm
