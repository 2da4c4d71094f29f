#include "broker/serve_verbs.h"

#include <linux/capability.h>

#include "broker/caller.h"
#include "protocol/call.h"
#include "verbs/layout.h"

namespace rdmashim::broker {
namespace {

using verbs::Request;
using verbs::Role;

constexpr std::string_view kWrongRoute =
    "refused a request that came by the wrong route; use the librdmashim.so of this rdmashim";

// Returns 0, or the refusal.
Result Charge(const Call& call, const Request& request) {
  Ledger& ledger = call.sandbox.ledger;
  const verbs::Resource resource = request.command->creates;
  const std::optional<uint64_t>& limit = ledger.limit(resource);
  if (!limit) return 0;
  call.mailbox().wants_done = true;
  if (ledger.Charge(resource, call.ticket)) return 0;
  // A process may have just died, with its objects not yet let go.
  call.sandbox.sessions.EndExited();
  if (ledger.Charge(resource, call.ticket)) return 0;
  return call.Refuse({policy::Rule::kLimit, *limit}, request);
}

// Returns 0 once the request stands in the window. Needs the slot's mutex.
Result Seal(const Call& call, SlotState& slot) {
  const VettedRequest vetted(call, verbs::DecodeVerbs);
  if (vetted.refusal() != 0) return vetted.refusal();
  const Request& request = vetted.request();

  const uintptr_t boundary = protocol::TailAddress(call.slot);
  if (request.command->site != verbs::Site::kCaller ||
      call.operand != boundary - verbs::HeaderToBoundary(request)) {
    return call.Fail(EACCES, kWrongRoute);
  }
  if (verbs::HeadBytes(request) > protocol::kSealedBytes) return -E2BIG;

  const Window& window = call.session->window();
  if (const absl::Status mapped = window.CheckMapped(call.ticket.thread, call.slot); !mapped.ok()) {
    return call.Fail(EACCES, "refused a request: " + std::string(mapped.message()));
  }
  // This shows that those were the caller's maps, and that its earlier calls are over.
  if (!call.sandbox.listener.IsPending(call.ticket.id)) return -EINTR;
  if (slot.reader != 0 && slot.reader != call.ticket.thread && !IsGone(slot.reader)) {
    return call.Fail(EBUSY, "refused a request for a slot that another thread may be using");
  }
  if (const Result refusal = Charge(call, request); refusal != 0) return refusal;

  slot.reader = call.ticket.thread;
  verbs::WriteHead(request, window.Sealed(call.slot), boundary);
  return 0;
}

}  // namespace

void SealVerbs(const Call& call) {
  SlotState& slot = call.session->slot(call.slot);
  std::unique_lock lock(slot.mutex);
  // A call that a signal has superseded must not speak into its successor's mailbox.
  if (!call.sandbox.listener.IsPending(call.ticket.id)) return;
  const Result refusal = Seal(call, slot);
  lock.unlock();
  if (refusal == 0) {
    call.sandbox.listener.Continue(call.ticket.id);
  } else {
    call.Reply(refusal);
  }
}

void FinishSealed(const Call& call) {
  SlotState& slot = call.session->slot(call.slot);
  {
    const std::lock_guard lock(slot.mutex);
    if (slot.reader == call.ticket.thread && call.sandbox.listener.IsPending(call.ticket.id)) {
      slot.reader = 0;
    }
  }
  call.Reply(0);
}

Result RunVerbs(const Call& call) {
  const std::shared_ptr<VerbsFile> file = call.session->Find(call.fd).verbs;
  if (file == nullptr) return -protocol::kUnknownFile;
  const VettedRequest vetted(call, verbs::DecodeVerbs);
  if (vetted.refusal() != 0) return vetted.refusal();
  const Request& request = vetted.request();
  if (request.header.driver_id != file->vendor().driver) return -EINVAL;

  if (verbs::IsSharedDoorbell(request)) {
    call.session->ringer().Start();
  } else if (request.command->site != verbs::Site::kBroker) {
    return call.Fail(EACCES, kWrongRoute);
  }
  if ((request.Number(Role::kQkey).value_or(0) & verbs::kControlledQkey) != 0 &&
      WouldLend(CAP_NET_RAW, call.ticket.thread)) {
    return -EPERM;
  }

  call.session->ringer().Flush();
  protocol::Slot& mailbox = call.mailbox();
  return call.sandbox.ledger.Refund(request.command->destroys, [&] {
    return file->uverbs().Run(request, mailbox.response, mailbox.written_outputs);
  });
}

}  // namespace rdmashim::broker
