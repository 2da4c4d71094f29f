// Every uverbs context that the sandbox may have, for the ledger to count in.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "base/unique_fd.h"
#include "broker/ledger/uverbs.h"

namespace rdmashim::broker {

using SharedFd = std::shared_ptr<const UniqueFd>;

// Not thread-safe.
class Contexts {
 public:
  // Called as the broker lets go of a context's last file. What it returns is called when the
  // context has gone, unless the broker has had the context back in between.
  using TakeStock = std::function<std::function<void()>(const Uverbs&)>;

  explicit Contexts(TakeStock take_stock) : take_stock_(std::move(take_stock)) {}

  // Every uverbs file must be watched before the program gets it.
  void Watch(const SharedFd& fd, uint32_t driver);

  // The program has been allowed to make a context, on whichever file.
  void NoteGrant() { ++unexplained_; }

  // Returns the fds that can now be closed. A file with no context yet is held on to: nothing would
  // show when it is gone, and it pins nothing. `in_flight` is how many grants of a context may yet
  // be used.
  std::vector<SharedFd> Unwatch(const SharedFd& fd, uint64_t in_flight);

  // Forgets, and refunds, the contexts that have gone.
  void Reap();

  // How many contexts are alive; nothing if that cannot be told.
  std::optional<uint64_t> Count();

  // A file for each of them; nothing if one is alive that the program claims to have closed.
  std::optional<std::vector<Uverbs>> Files();

 private:
  struct Context {
    UniqueFd channel;  // see Uverbs::NewChannel
    std::function<void()> refund{};
  };
  struct File {
    SharedFd fd;
    uint32_t driver;
    Context* context = nullptr;
    bool wanted = true;

    [[nodiscard]] Uverbs uverbs() const { return {fd->get(), driver}; }
  };

  bool FindContext(File& file);
  bool FindAllContexts();

  const TakeStock take_stock_;
  std::list<File> files_;
  std::list<Context> contexts_;

  // Once a file without a context has been given up, a grant that led to no known context may have
  // led to one there.
  bool gave_up_ = false;
  uint64_t unexplained_ = 0;
};

}  // namespace rdmashim::broker
