// Counts the sandbox's objects against its limits.
//
// The broker sees neither the result of a command that runs in the caller, nor which fd it finally
// ran on. So the ledger keeps an upper bound. It rises with each grant, and falls only on the
// kernel's word: a destroy that the broker ran, a context that has gone, or a recount of every
// context's list. Recounts happen only at a limit.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "broker/uverbs.h"
#include "policy/policy.h"
#include "sandbox/unique_fd.h"

namespace rdmashim::broker {

using SharedFd = std::shared_ptr<const UniqueFd>;

// A system call of the program's: its thread, and its notification's id. Ids rise.
struct Ticket {
  pid_t thread;
  uint64_t id;
};

// Thread-safe.
class Ledger {
 public:
  explicit Ledger(const policy::Limits& limits);

  [[nodiscard]] const std::optional<uint64_t>& limit(verbs::Resource resource) const {
    return limits_[static_cast<size_t>(resource)];
  }

  // Every uverbs file must be watched before the program gets it. Unwatch lets the fd go, unless
  // the file has no context yet: nothing would then show when it is gone, and it pins nothing.
  void Watch(const SharedFd& fd, uint32_t driver);
  void Unwatch(const SharedFd& fd);

  // Charges for one object that this call may create. Returns whether the limit allows it.
  [[nodiscard]] bool Charge(verbs::Resource resource, Ticket call);

  // The thread has made this call, so its earlier ones are over.
  void Observe(Ticket call);

  // Runs a destroy, and refunds it if it succeeds.
  template <typename Destroy>
  Result Refund(verbs::Resource resource, Destroy destroy) {
    if (!limit(resource)) return destroy();
    const uint64_t epoch = Epoch(resource);
    const Result result = destroy();
    if (result == 0) Subtract(resource, epoch);
    return result;
  }

 private:
  static constexpr size_t kResources = static_cast<size_t>(verbs::Resource::kCount);
  using Counts = std::array<uint64_t, kResources>;

  struct Context {
    UniqueFd channel;   // see Uverbs::NewChannel
    Counts at_least{};  // its objects when the broker last let go of it
  };
  struct File {
    SharedFd fd;
    uint32_t driver;
    Context* context = nullptr;
    bool wanted = true;

    [[nodiscard]] Uverbs uverbs() const { return {fd->get(), driver}; }
  };
  struct Grant {
    Ticket call;
    verbs::Resource resource;
  };

  uint64_t Epoch(verbs::Resource resource);
  void Subtract(verbs::Resource resource, uint64_t epoch);

  // These need the mutex.
  bool FindContext(File& file);
  std::vector<SharedFd> ReleaseUnwanted();
  void ReapContexts();
  void Recount(verbs::Resource resource);

  const policy::Limits limits_;
  const bool active_;

  std::mutex mutex_;
  Counts used_{};
  Counts epochs_{};  // how many recounts there have been
  std::vector<Grant> in_flight_;
  std::list<File> files_;
  std::list<Context> contexts_;
  bool blind_ = false;  // a file may be alive that the ledger cannot see
};

}  // namespace rdmashim::broker
