// The aims that this sandbox holds on its node. tenancy/hold_store.h has the node's side.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>

#include "absl/functional/function_ref.h"
#include "base/event_loop.h"
#include "base/mutex.h"
#include "tenancy/addresses.h"
#include "tenancy/hold_store.h"
#include "tenancy/kernel_connections.h"

namespace rdmashim::broker {

// Thread-safe. It must last until the broker exits.
class Holds {
 public:
  // The aim is held for as long as any copy lives.
  using Hold = std::shared_ptr<const void>;

  struct Claimed {
    Hold hold{};  // null if the kernel or another owner has the aim
    std::optional<tenancy::HoldStore::Claimed> rival{};
    std::optional<tenancy::Holder>
        reservation{};  // that the agent had made for `own_qp`, or for any
  };
  struct Claimant {
    std::optional<uint32_t> roce_device{};  // on which the kernel may have such a connection
    std::optional<uint32_t> own_qp{};       // on the shim's word
    pid_t program = 0;                      // see tenancy::Holder
  };

  Holds(std::string sandbox, tenancy::HoldStore::Kind kind, EventLoop& loop)
      : sandbox_(std::move(sandbox)), kind_(kind), loop_(loop), store_(kind) {}

  // Before the first claim. It is called, on a thread that may block, with each held aim for which
  // the kernel has since made a connection.
  void WhenKernelWins(std::function<void(const control::Aim&)> callback) {
    kernel_wins_ = std::move(callback);
  }

  // With kIfReserved, there is no hold unless the agent has reserved the aim for this sandbox.
  enum class When : uint8_t { kAlways, kIfReserved };
  absl::StatusOr<Claimed> Claim(const control::Aim& aim, const Claimant& claimant,
                                When when = When::kAlways);
  // Ends a rival's QP first, if its broker can be made to.
  absl::StatusOr<Claimed> TakeOver(const control::Aim& aim, const Claimant& claimant);

  // A command that aims a QP holds the result until that QP is in its table. Null if the hold has
  // been lost since it was claimed.
  Hold Use(const control::Aim& aim);
  // Whether Use would succeed at the moment.
  bool Has(const control::Aim& aim);

  // Has `end_qps` end all that have this aim, while no command can make another, and then gives the
  // hold up. `successor` is as in control::Yield.
  absl::Status Yield(const control::Aim& aim, const std::string& successor,
                     absl::FunctionRef<absl::Status()> end_qps);
  // Unless a QP rests on it.
  void DropReservation(const control::Aim& aim);
  // Returns once the commands that are using a hold now are over.
  void AwaitCommands();

  // As the broker ends.
  void ReleaseAll();

 private:
  struct State {
    [[nodiscard]] bool IsUsable() const { return is_held && yielding == 0; }

    size_t holders = 0;
    size_t commands = 0;
    int yielding = 0;
    bool is_held = false;
    bool is_recorded = false;       // the entry in the store is this broker's, and no sibling's
    int64_t promised_until_ns = 0;  // the peer's broker may count on that entry, unasked
  };

  [[nodiscard]] tenancy::Holder HolderFor(const Claimant& claimant) const;
  void Drop(const control::Aim& aim, size_t State::*count);
  bool KernelHas(const control::Aim& aim, uint32_t device) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReadKernel() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CheckKernelSoon(std::chrono::milliseconds delay) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CheckKernel();
  void WatchUevents();

  const std::string sandbox_;
  const tenancy::HoldStore::Kind kind_;
  const pid_t broker_ = getpid();
  EventLoop& loop_;
  std::function<void(const control::Aim&)> kernel_wins_;

  Mutex<LockRank::kHolds> mutex_;
  tenancy::HoldStore store_ ABSL_GUARDED_BY(mutex_);
  bool has_claimed_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<control::Aim, State> states_ ABSL_GUARDED_BY(mutex_);

  tenancy::KernelConnections kernel_ ABSL_GUARDED_BY(mutex_);
  std::set<uint32_t> devices_ ABSL_GUARDED_BY(mutex_);
  std::set<control::Aim> kernel_aims_ ABSL_GUARDED_BY(mutex_);
  std::set<control::Address> kernel_peers_ ABSL_GUARDED_BY(mutex_);  // that it has ever had
  tenancy::Clock::time_point kernel_read_ ABSL_GUARDED_BY(mutex_);
  bool is_check_due_ ABSL_GUARDED_BY(mutex_) = false;
  UniqueFd timer_;
  UniqueFd uevents_;
};

}  // namespace rdmashim::broker
