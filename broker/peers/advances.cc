#include "broker/peers/advances.h"

#include <algorithm>
#include <thread>

#include "base/log.h"
#include "base/threads.h"
#include "tenancy/hold_store.h"

namespace rdmashim::broker {
namespace {

// Of a withdrawal that is not answered.
constexpr std::chrono::milliseconds kRetryAfter(2000);
constexpr int kMostFailures = 30;

}  // namespace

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

void Advances::NoteReserved(const Tickets& tickets, const AgentLink::Answer& answer) {
  const auto sandbox = std::make_shared<const std::string>(answer.peer.sandbox);
  std::span reserved = answer.reserved;
  const MutexLock lock(mutex_);
  for (const std::shared_ptr<Ticket>& ticket : tickets) {
    if (reserved.empty() || reserved.front() != ticket->number) continue;
    ticket->reserved_for_ = sandbox;
    reserved = reserved.subspan(1);
  }
}

bool Advances::IsReservedFor(const Ticket& ticket, const std::string& sandbox) {
  const MutexLock lock(mutex_);
  return ticket.reserved_for_ && *ticket.reserved_for_ == sandbox &&
         tenancy::BootNanoseconds() - ticket.id <= tenancy::kReservationIsNewsNs;
}

// Even with no answer to the advance, as that may have been lost.
void Advances::Withdraw(const Ticket& ticket) try {
  const MutexLock lock(mutex_);
  unsent_[{ticket.aim.source, ticket.aim.peer}].numbers[ticket.id].push_back(ticket.number);
  is_sending_ = is_sending_ || StartDetached([this] { SendWithdrawals(); });
} catch (const std::bad_alloc&) {
  Log(LogLevel::kError, "the broker is out of memory; raise the limit (`ulimit -v`)");
}

void Advances::Send(const control::Aim& addresses, Withdrawals& withdrawals) {
  for (auto& numbers = withdrawals.numbers; !numbers.empty(); numbers.erase(numbers.begin())) {
    const auto prepare = [&] {
      return std::optional(
          control::QpPair{.advance = {numbers.begin()->first, numbers.begin()->second}});
    };
    if (!agent_.Ask(control::Question::Of::kWithdrawal, addresses, prepare).ok()) {
      ++withdrawals.failures;
      return;
    }
  }
}

// One that is given up leaves its reservations until either sandbox ends, and lets nothing through.
void Advances::SendWithdrawals() try {
  for (Unsent taken;;) {
    // Tickets go one after another.
    std::this_thread::sleep_for(taken.empty() ? AgentLink::kLongestGathering : kRetryAfter);
    MutexLock lock(mutex_);
    for (const auto& [addresses, withdrawals] : std::exchange(unsent_, {})) {
      for (const auto& [id, numbers] : withdrawals.numbers)
        std::ranges::copy(numbers, std::back_inserter(taken[addresses].numbers[id]));
    }
    is_sending_ = !taken.empty();
    if (!is_sending_) return;
    lock.unlock();
    for (auto& [addresses, withdrawals] : taken) Send(addresses, withdrawals);
    std::erase_if(taken, [](const auto& one) {
      return one.second.numbers.empty() || one.second.failures == kMostFailures;
    });
  }
} catch (const std::bad_alloc&) {
  const MutexLock lock(mutex_);
  is_sending_ = false;
  throw;
}

}  // namespace rdmashim::broker
