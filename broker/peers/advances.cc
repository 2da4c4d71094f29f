#include "broker/peers/advances.h"

#include <algorithm>
#include <thread>

#include "base/threads.h"
#include "tenancy/hold_store.h"

namespace rdmashim::broker {

Advances::Ticket::~Ticket() { advances_.Withdraw(*this); }

// As with a file's read-ahead, the window grows with the run, which bounds what a wrong guess
// wastes. It is refilled when half is left, so the far node's ranks need not be in step with these.
size_t Advances::Window::After(uint32_t handle, const control::Aim& aim) {
  constexpr size_t kShortestRun = 8;
  if (run_ == 0 || handle <= handle_ || !aim.HasAddressesOf(aim_)) {
    run_ = 0;
    due_at_ = kShortestRun;
  }
  aim_ = aim;
  handle_ = handle;
  if (++run_ < due_at_) return 0;
  const size_t size = std::min(2 * run_, control::kMostAdvances);
  due_at_ = run_ + size / 2;
  return size;
}

void Advances::Take(Grant grant, const Tickets& tickets, std::span<const uint32_t> reserved) {
  const auto shared = std::make_shared<const Grant>(std::move(grant));
  const MutexLock lock(mutex_);
  for (const std::shared_ptr<Ticket>& ticket : tickets) {
    if (reserved.empty() || reserved.front() != ticket->number) continue;
    ticket->grant_ = shared;
    reserved = reserved.subspan(1);
  }
}

std::optional<std::string> Advances::Spend(Ticket& ticket, const control::Aim& aim) {
  if (!ticket.IsFor(aim)) return std::nullopt;
  const MutexLock lock(mutex_);
  const std::shared_ptr<const Grant> grant = std::move(ticket.grant_);
  if (!grant || tenancy::BootNanoseconds() - grant->id > tenancy::kReservationIsNewsNs)
    return std::nullopt;
  return grant->sandbox;
}

void Advances::Withdraw(Ticket& ticket) {
  const MutexLock lock(mutex_);
  if (!ticket.grant_) return;
  unsent_[ticket.grant_].push_back(ticket.number);
  is_sending_ = is_sending_ || StartDetached([this] { SendWithdrawals(); });
}

// One that is lost leaves its reservations until the far sandbox ends, and so lets nothing through.
void Advances::SendWithdrawals() {
  MutexLock lock(mutex_);
  while (!unsent_.empty()) {
    lock.unlock();
    std::this_thread::sleep_for(AgentLink::kLongestGathering);  // tickets go one after another
    lock.lock();
    const auto grants = std::exchange(unsent_, {});
    lock.unlock();
    for (const auto& [grant, numbers] : grants) {
      const control::QpPair withdrawal = {.advances = numbers, .advance_id = grant->id};
      const auto prepare = [&] { return std::optional(withdrawal); };
      agent_.Ask(control::Question::Of::kWithdrawal, grant->aim, prepare).IgnoreError();
    }
    lock.lock();
  }
  is_sending_ = false;
}

}  // namespace rdmashim::broker
