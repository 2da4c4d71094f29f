#include "broker/stages/window_needs.h"

#include "protocol/call.h"

namespace rdmashim::broker {
namespace {

// Returns kAborted if the call was abandoned meanwhile, as the thread may then have gone on to an
// exec, and the maps have been another program's.
absl::Status LookUpWindow(const Call& call, SlotState& slot)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(slot.mutex) {
  const pid_t thread = call.notification.thread;
  const std::shared_ptr<const Witness> witness = call.session->witnesses().Find();
  const Window& window = call.session->window();
  absl::Status mapped = window.CheckMapped(thread, call.slot);
  if (absl::IsUnavailable(mapped) && slot.maps && HasThread(call.session->process(), thread)) {
    mapped = window.CheckMappedIn(slot.maps.get(), call.slot);
  }
  const bool remember = mapped.ok() && witness && witness->VouchesFor(thread);
  // An answer that is not remembered needs no check, as the kernel continues no abandoned call.
  if ((remember || !mapped.ok()) && !call.listener->IsPending(call.notification.id))
    return absl::AbortedError("the call was abandoned");
  if (remember) slot.mapped_since = witness;
  return mapped;
}

}  // namespace

policy::Needs WindowNeeds(const Call& call, SlotState& slot) {
  policy::Needs needs;
  const pid_t thread = call.notification.thread;
  const std::shared_ptr<const Witness> witness = slot.mapped_since.lock();
  const absl::Status mapped =
      witness && witness->VouchesFor(thread) ? absl::OkStatus() : LookUpWindow(call, slot);
  if (mapped.ok()) {
    if (slot.reader && !call.notification.Follows(*slot.reader) && !IsGone(slot.reader->thread))
      needs.Add(policy::Violation{EBUSY, "another thread may still be using its slot"});
  } else if (absl::IsPermissionDenied(mapped)) {
    needs.Add(policy::Violation{EACCES, std::string(mapped.message())});
  } else {
    needs.Silence();
    needs.Fail(absl::IsAborted(mapped) ? -EINTR : -protocol::kAsksForMaps);
  }
  return needs;
}

}  // namespace rdmashim::broker
