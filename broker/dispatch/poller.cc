#include "broker/dispatch/poller.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "base/poll_now.h"
#include "base/spin.h"
#include "host/cores.h"

namespace rdmashim::broker {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr unsigned kCallsInBurst = 8;
constexpr Clock::time_point kWhilePolling = Clock::time_point::max();

// No poller starts before this.
constinit std::atomic<Clock::time_point> next_start{Clock::time_point::min()};

// The longest gap in a burst, and so the longest that the poller spins in vain. It is the time of
// 512 system calls, which on any machine is that of several trips.
Clock::duration Patience() {
  static const Clock::duration patience = [] {
    constexpr int kTimed = 16;
    Clock::duration least = 100us;
    for (int round = 0; round < 4; ++round) {
      const Clock::time_point before = Clock::now();
      for (int call = 0; call < kTimed; ++call) std::ignore = PollNow(-1, 0);
      least = std::min(least, Clock::now() - before);
    }
    return 512 / kTimed * least;
  }();
  return patience;
}

// Returns how many commands it has served.
size_t Poll(const host::Cores& cores, int callers_core, protocol::Polling& polling,
            const ServePosted& serve) {
  // The worker that has served the burst is counted too, until the caller has let it run again.
  if (!cores.HaveRoomForAllBut(1)) return 0;
  // The kernel may have started this thread there, where it and the caller could only take turns.
  host::LeaveCore(callers_core);
  size_t served = 0;
  uint64_t seen = polling.posted.sequence;
  Clock::time_point last_post = Clock::now();
  Clock::time_point next_check = last_post;
  polling.patience_ns = static_cast<uint32_t>(std::chrono::nanoseconds(Patience()).count() / 2);
  for (unsigned spins = 0;; ++spins) {
    if (const uint64_t sequence = polling.posted.sequence; sequence != seen) {
      if (!serve(polling.posted)) return served;
      seen = sequence;
      ++served;
      last_post = Clock::now();
    } else if (spins % 64 != 0) {
      PauseSpinning();
      continue;
    } else {
      sched_yield();  // a task may be bound to this core
    }
    const Clock::time_point now = Clock::now();
    if (now - last_post > Patience()) return served;
    if (served < kCallsInBurst || now < next_check) continue;
    if (!cores.HaveRoomForAllBut(0)) return served;
    next_check = now + 16 * Patience();
  }
}

void RunPoller(const std::shared_ptr<Session>& session, size_t slot, int callers_core,
               const ServePosted& serve) {
  const host::Cores cores;
  // Under a quota, the time that the poller spins is the job's.
  const bool may_poll = cores.count() > 1 && !host::HasCpuQuota();
  protocol::Polling& polling = session->mailbox().slots[slot].polling;
  const size_t served = may_poll ? Poll(cores, callers_core, polling, serve) : 0;
  polling.patience_ns = 0;
  // A start costs several trips, so one that has not paid is not made again soon.
  const Clock::duration pause = !may_poll                    ? 10s
                                : served < 4 * kCallsInBurst ? 400 * Patience()
                                                             : 0s;
  next_start = Clock::now() + pause;
}

}  // namespace

void PollIfWorthwhile(const Call& call, absl::FunctionRef<ServePosted()> make_server) {
  const Clock::time_point now = Clock::now();
  Clock::time_point start = next_start;
  if (now < start) return;
  SlotState& slot = call.session->slot(call.slot);
  if (now - slot.last_answer.exchange(now) > Patience()) slot.calls_in_burst = 0;
  if (++slot.calls_in_burst < kCallsInBurst ||
      !next_start.compare_exchange_strong(start, kWhilePolling))
    return;
  try {
    // A worker is woken on its caller's core.
    std::thread([session = call.session, slot = call.slot, core = sched_getcpu(),
                 serve = make_server()] {
      try {
        RunPoller(session, slot, core, serve);
      } catch (const std::bad_alloc&) {
        session->mailbox().slots[slot].polling.patience_ns = 0;  // and no other poller starts
      }
    }).detach();
  } catch (const std::exception&) {
    next_start = now + 10s;  // threads are scarce, and the workers need them more
  }
}

}  // namespace rdmashim::broker
