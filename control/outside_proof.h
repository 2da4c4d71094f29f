// How a caller proves to a broker that it is outside every sandbox.
//
// A confined program has its owner's uid, so that proves nothing. But the filter of every release
// forbids it a seccomp listener of its own. So the caller sends a new listener, and then makes a
// call that this traps. The call names the sandbox: any user can pose as a broker, and must not get
// a proof that is good for another.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "base/unique_fd.h"

namespace rdmashim::control {

// A child process, whose fds the listener's holder could replace, and so not the caller itself.
class ProvingChild {
 public:
  // The child calls `send` with the listener, or with -1 if it cannot have one. It must only make
  // system calls.
  ProvingChild(const std::string& sandbox_id, absl::FunctionRef<void(int)> send, int keep_fd);
  ProvingChild(const ProvingChild&) = delete;
  ProvingChild& operator=(const ProvingChild&) = delete;
  ~ProvingChild();

 private:
  pid_t pid_;
};

bool ProvesOutside(const UniqueFd& listener, const std::string& sandbox_id);

}  // namespace rdmashim::control
