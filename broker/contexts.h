// Every uverbs context that the sandbox may have, for the ledger to count in.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "broker/uverbs.h"
#include "sandbox/unique_fd.h"

namespace rdmashim::broker {

using SharedFd = std::shared_ptr<const UniqueFd>;

// Not thread-safe.
class Contexts {
 public:
  // Every uverbs file must be watched before the program gets it.
  void Watch(const SharedFd& fd, uint32_t driver);

  // Returns the fds that can now be closed. A file with no context yet is held on to: nothing would
  // show when it is gone, and it pins nothing.
  std::vector<SharedFd> Unwatch(const SharedFd& fd);

  // How many contexts are alive; nothing if that cannot be told.
  std::optional<uint64_t> Count();

  // A file for each of them; nothing if one is alive that the program claims to have closed.
  std::optional<std::vector<Uverbs>> Files();

 private:
  struct File {
    SharedFd fd;
    uint32_t driver;
    const UniqueFd* context = nullptr;  // an element of channels_
    bool wanted = true;

    [[nodiscard]] Uverbs uverbs() const { return {fd->get(), driver}; }
  };

  bool FindContext(File& file);
  void Reap();

  std::list<File> files_;
  std::list<UniqueFd> channels_;  // one for each context; see Uverbs::NewChannel
  bool blind_ = false;            // a file may be alive that is in neither list
};

}  // namespace rdmashim::broker
