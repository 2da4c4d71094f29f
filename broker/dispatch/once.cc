#include "broker/dispatch/once.h"

namespace rdmashim::broker {
namespace {

void RunInSlot(Once run, Generation& services, const Call& call, uint64_t sequence, SlotState& slot)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(slot.mutex) {
  slot.sequence = sequence;
  slot.running = true;
  Result result = 0;
  try {
    const MutexUnlock unlocked(slot.mutex);
    result = run(services, call);
  } catch (const std::exception&) {
    result = -ENOMEM;  // out of memory or threads
  }
  slot.running = false;
  slot.result = result;
}

}  // namespace

void RunOnce(Once run, Generation& services, const Call& call, uint64_t sequence) {
  SlotState& slot = call.session->slot(call.slot);
  MutexLock lock(slot.mutex);
  if (!slot.TakeIfLatest(call.notification)) return;
  if (slot.running && sequence != slot.sequence) return call.Reply(-EBUSY);
  slot.reply_to = call.notification.id;
  if (slot.running) return;
  if (sequence != slot.sequence || slot.result == -EINTR)
    RunInSlot(run, services, call, sequence, slot);
  const uint64_t id = slot.reply_to.value_or(0);
  const Result result = slot.result;
  lock.unlock();
  call.listener->Reply(id, result);
}

bool RunPosted(Once run, Generation& services, const Call& call, uint64_t sequence) {
  SlotState& slot = call.session->slot(call.slot);
  MutexLock lock(slot.mutex);
  if (slot.running || sequence <= slot.sequence) return false;
  slot.reply_to.reset();
  RunInSlot(run, services, call, sequence, slot);
  const std::optional<uint64_t> id = slot.reply_to;
  const Result result = slot.result;
  lock.unlock();
  if (id) {
    // The kernel wakes the caller on this core.
    call.listener->Reply(*id, result);
    return false;
  }
  protocol::Polling& polling = call.mailbox().polling;
  polling.result.store(static_cast<int32_t>(result), std::memory_order_relaxed);
  polling.answered.store(sequence, std::memory_order_release);
  return true;
}

}  // namespace rdmashim::broker
