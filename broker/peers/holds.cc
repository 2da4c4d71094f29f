#include "broker/peers/holds.h"

#include <linux/netlink.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/timerfd.h>

#include <algorithm>

#include "absl/time/time.h"
#include "base/status_macros.h"
#include "base/threads.h"

namespace rdmashim::broker {
namespace {

using namespace std::chrono_literals;
using Outcome = tenancy::HoldStore::Claimed::Outcome;

// The kernel announces no connection of its own, and listing them for each connect would be slow.
// So they are read this often while the program connects, and once more after it has.
constexpr auto kKernelPeriod = 250ms;
// The kernel may connect again at any time to a machine that it has been connected to.
constexpr auto kSharedPeerPeriod = 1000ms;

}  // namespace

tenancy::Holder Holds::HolderFor(const Claimant& claimant) const {
  return {sandbox_, broker_, claimant.program};
}

absl::StatusOr<Holds::Claimed> Holds::Claim(const control::Aim& aim, const Claimant& claimant,
                                            When when) {
  const MutexLock lock(mutex_);
  std::optional<tenancy::HoldStore::Claimed> found =
      when == When::kIfReserved ? store_.ClaimReserved(aim, sandbox_) : std::nullopt;
  if ((when == When::kIfReserved && !found) ||
      (claimant.roce_device && KernelHas(aim, *claimant.roce_device)))
    return Claimed();
  if (!std::exchange(has_claimed_, true) && kind_ == tenancy::HoldStore::Kind::kVoluntary)
    store_.Tidy();
  auto known = states_.lower_bound(aim);
  const bool is_known = known != states_.end() && known->first == aim;
  if (is_known && known->second.yielding != 0) return Claimed();
  Claimed claimed;
  if (!is_known || !known->second.is_held) {
    if (!found) {
      ASSIGN_OR_RETURN(found, store_.Claim(aim, HolderFor(claimant)));
    }
    if (found->outcome == Outcome::kRival) return Claimed{.rival = std::move(found)};
    known = states_.try_emplace(known, aim);
    known->second.is_held = true;
    known->second.is_recorded =
        found->outcome == Outcome::kMade || found->holder.sandbox == sandbox_;
    const bool is_reserved = found->outcome == Outcome::kOwnAlready && found->holder.broker == 0;
    const bool is_advance = is_reserved && found->holder.qp == tenancy::Holder::kAnyQp;
    if (is_advance)
      known->second.promised_until_ns =
          (found->holder.second + 1) * 1'000'000'000 + tenancy::kReservationIsNewsNs;
    if (is_advance || (is_reserved && claimant.own_qp == found->holder.qp))
      claimed.reservation = std::move(found->holder);
  }
  ++known->second.holders;
  claimed.hold = {this, [aim](Holds* holds) { holds->Drop(aim, &State::holders); }};
  return claimed;
}

absl::StatusOr<Holds::Claimed> Holds::TakeOver(const control::Aim& aim, const Claimant& claimant) {
  // The rival may have let go meanwhile, and a third have come.
  constexpr int kMostRivals = 8;
  for (int rivals = 0;; ++rivals) {
    ASSIGN_OR_RETURN(Claimed claimed, Claim(aim, claimant));
    if (!claimed.rival || rivals == kMostRivals ||
        !tenancy::HoldStore::Evict(aim, *claimed.rival, HolderFor(claimant), kind_).ok())
      return claimed;
  }
}

Holds::Hold Holds::Use(const control::Aim& aim) {
  const MutexLock lock(mutex_);
  const auto found = states_.find(aim);
  if (found == states_.end() || !found->second.IsUsable()) return nullptr;
  ++found->second.commands;
  return {this, [aim](Holds* holds) { holds->Drop(aim, &State::commands); }};
}

bool Holds::Has(const control::Aim& aim) {
  const MutexLock lock(mutex_);
  const auto found = states_.find(aim);
  return found != states_.end() && found->second.IsUsable();
}

void Holds::Drop(const control::Aim& aim, size_t State::*count) {
  const MutexLock lock(mutex_);
  State& state = states_[aim];
  --(state.*count);
  if (state.holders + state.commands != 0 || state.yielding != 0) return;
  // An advance that is left here goes with its withdrawal.
  if (state.is_held && state.is_recorded && tenancy::BootNanoseconds() > state.promised_until_ns)
    store_.Release(aim);
  states_.erase(aim);
}

absl::Status Holds::Yield(const control::Aim& aim, const std::string& successor,
                          absl::FunctionRef<absl::Status()> end_qps) {
  constexpr int kLongestCommandMs = 3000;
  MutexLock lock(mutex_);
  State& state = states_[aim];
  ++state.yielding;
  for (int waits = 0; state.commands != 0 && waits < kLongestCommandMs; ++waits) {
    const MutexUnlock unlocked(mutex_);
    usleep(1000);
  }
  absl::Status status = absl::UnavailableError("a command of its is stuck; see dmesg");
  if (state.commands == 0) {
    const MutexUnlock unlocked(mutex_);
    status = end_qps();
  }
  const std::optional<tenancy::Holder> next = tenancy::Holder::Decode(successor);
  if (status.ok() && store_.Read(aim).value_or(tenancy::Holder()).sandbox == sandbox_) {
    if (next) status = store_.Replace(aim, *next);
    if (!next) store_.Release(aim);
  } else if (status.ok() && next) {
    // A program that claims and lets go in turn must not slip in again.
    status = store_.Claim(aim, *next).status();
  }
  state.is_held &= !status.ok();
  --state.yielding;
  ++state.holders;
  lock.unlock();
  Drop(aim, &State::holders);
  return status;
}

void Holds::DropReservation(const control::Aim& aim) {
  const MutexLock lock(mutex_);
  if (const auto used = states_.find(aim); used != states_.end()) {
    used->second.promised_until_ns = 0;
  } else if (store_.Read(aim).value_or(tenancy::Holder()).sandbox == sandbox_) {
    store_.Release(aim);
  }
}

void Holds::AwaitCommands() {
  std::vector<control::Aim> used;
  MutexLock lock(mutex_);
  for (const auto& [aim, state] : states_) {
    if (state.commands != 0) used.push_back(aim);
  }
  const auto is_over = [this](const control::Aim& aim) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto found = states_.find(aim);
    return found == states_.end() || found->second.commands == 0;
  };
  constexpr int kLongestCommandMs = 3000;
  for (int waits = 0; !used.empty() && waits < kLongestCommandMs; ++waits) {
    lock.unlock();
    usleep(1000);
    lock.lock();
    std::erase_if(used, is_over);
  }
}

void Holds::ReleaseAll() {
  const MutexLock lock(mutex_);
  for (auto& [aim, state] : states_) {
    if (std::exchange(state.is_held, false) && state.is_recorded) store_.Release(aim);
  }
  store_.RemoveFolderIfEmpty();
}

void Holds::ReadKernel() {
  kernel_aims_ = kernel_.Of(devices_);
  kernel_read_ = tenancy::Clock::now();
  for (const control::Aim& aim : kernel_aims_) kernel_peers_.insert(aim.peer);
}

bool Holds::KernelHas(const control::Aim& aim, uint32_t device) {
  if (!timer_) {
    timer_ = UniqueFd(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    uevents_ = UniqueFd(
        socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_KOBJECT_UEVENT));
    const sockaddr_nl of_kernel = {AF_NETLINK, 0, 0, 1};
    if (bind(uevents_.get(), reinterpret_cast<const sockaddr*>(&of_kernel), sizeof of_kernel) == 0)
      WatchUevents();
  }
  if (devices_.insert(device).second || kernel_peers_.contains(aim.peer) ||
      tenancy::Clock::now() - kernel_read_ > kKernelPeriod)
    ReadKernel();
  CheckKernelSoon(kKernelPeriod);
  return kernel_aims_.contains(aim);
}

// A first connection to storage brings a new device: an NVMe controller, a SCSI host or a mount's.
void Holds::WatchUevents() {
  std::ignore = loop_.Once(uevents_.get(), EPOLLIN, [this] {
    for (char first = 0; recv(uevents_.get(), &first, 1, 0) >= 0 || errno == ENOBUFS;) {
    }
    // Off the loop's thread, as the lock may be held for a while.
    const auto note = [this] {
      const MutexLock lock(mutex_);
      if (!states_.empty()) CheckKernelSoon(kKernelPeriod);
      WatchUevents();
    };
    if (!StartDetached(note)) note();
  });
}

void Holds::CheckKernelSoon(std::chrono::milliseconds delay) {
  if (is_check_due_) return;
  const itimerspec when = {{}, absl::ToTimespec(absl::FromChrono(delay))};
  const auto check = [this] {
    if (!StartDetached([this] { CheckKernel(); })) CheckKernel();
  };
  is_check_due_ = timerfd_settime(timer_.get(), 0, &when, nullptr) == 0 &&
                  loop_.Once(timer_.get(), EPOLLIN, check) != 0;
}

void Holds::CheckKernel() {
  MutexLock lock(mutex_);
  is_check_due_ = false;
  if (states_.empty()) return;
  ReadKernel();
  std::vector<control::Aim> lost;
  for (const auto& [aim, state] : states_) {
    if (!state.is_held || !kernel_peers_.contains(aim.peer)) continue;
    CheckKernelSoon(kSharedPeerPeriod);
    if (kernel_aims_.contains(aim)) lost.push_back(aim);
  }
  lock.unlock();
  std::ranges::for_each(lost, kernel_wins_);
}

}  // namespace rdmashim::broker
