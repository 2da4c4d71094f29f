#include "broker/serve/window_needs.h"

#include "protocol/call.h"

namespace rdmashim::broker {

policy::Needs WindowNeeds(const Call& call, const SlotState& slot) {
  policy::Needs needs;
  const pid_t thread = call.notification.thread;
  const Window& window = call.session->window();
  absl::Status mapped = window.CheckMapped(thread, call.slot);
  if (absl::IsUnavailable(mapped) && slot.maps && HasThread(call.session->process(), thread)) {
    mapped = window.CheckMappedIn(slot.maps.get(), call.slot);
  }
  // If the call was abandoned meanwhile, the thread may have gone on to an exec, so that those were
  // another program's maps, or to a newer call, whose request the kernel is reading from this slot.
  if (!call.listener->IsPending(call.notification.id)) {
    needs.Silence();
    needs.Fail(-EINTR);
  } else if (absl::IsUnavailable(mapped)) {
    needs.Silence();
    needs.Fail(-protocol::kAsksForMaps);
  } else if (!mapped.ok()) {
    needs.Add(policy::Violation{EACCES, std::string(mapped.message())});
  } else if (slot.reader != 0 && slot.reader != thread && !IsGone(slot.reader)) {
    needs.Add(policy::Violation{EBUSY, "another thread may still be using its slot"});
  }
  return needs;
}

}  // namespace rdmashim::broker
