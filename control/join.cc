#include "control/join.h"

#include <sys/resource.h>

#include "confine/enter.h"
#include "protocol/call.h"

namespace rdmashim::control {

bool Joiner::ReceiveOffer(Offer& offer) {
  Frame frame;
  if (!Expect(link_, Kind::kOffer, frame, if_silent_, error_, &ruleset_)) return false;
  if (frame.Unpack(offer) && (!offer.voluntary || offer.shim_protocol == protocol::kVersion))
    return true;
  error_.Add("%s", if_silent_);
  return false;
}

bool Joiner::Accept(const Offer& offer) {
  // Before the filter, which lets no process change its label.
  const rlimit label = {offer.label, offer.label};
  if (offer.label != 0) syscall(SYS_prlimit64, 0, RLIMIT_LOCKS, &label, nullptr);
  const UniqueFd listener = offer.voluntary
                                ? confine::Confine(offer.confinement, ruleset_.get(), error_)
                                : confine::InstallFilter(offer.confinement, error_);
  if (!listener) return false;
  Send(link_, Kind::kListener, {}, listener.get());  // if the broker has gone, Begin says so
  return true;
}

bool Joiner::Begin(pid_t process) {
  Frame frame;
  Send(link_, Kind::kBegin, BodyOf(process));
  return Expect(link_, Kind::kDone, frame, if_silent_, error_);
}

}  // namespace rdmashim::control
