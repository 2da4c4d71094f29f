// Gets the broker a file of each context, to send its own commands on.
//
// The broker lets go of a file when the shim says that the program has closed it, or it would keep
// the context alive. But the context may live on in a dup, in a child or across an exec.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "broker/rdma/ledger/ledger.h"

namespace rdmashim::broker {

class ContextFiles {
 public:
  // Looks among the fds of the sandbox's processes for the contexts that the broker has let go of.
  // While this lives, the ledger counts those too.
  ContextFiles(Ledger& ledger, absl::FunctionRef<bool(pid_t)> is_in_sandbox);
  ContextFiles(const ContextFiles&) = delete;
  ContextFiles& operator=(const ContextFiles&) = delete;
  ~ContextFiles();

  // Null if the context is out of reach: only a mapping or a socket holds it, or the broker may not
  // take the process's fds. The result keeps it alive, so do not hold that for long.
  [[nodiscard]] SharedFd Of(const SharedFd& channel) const;

 private:
  void Recover(pid_t process, std::vector<LiveContext>& missing);

  Ledger& ledger_;
  std::map<const UniqueFd*, std::weak_ptr<const UniqueFd>> files_;  // by the channel
  std::vector<SharedFd> recovered_;
};

// Waits a moment at most for the context to go, as it does soon after an honest close.
bool HasGone(const SharedFd& channel, int milliseconds);

}  // namespace rdmashim::broker
