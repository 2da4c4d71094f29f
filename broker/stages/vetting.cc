#include "broker/stages/vetting.h"

#include <algorithm>
#include <atomic>

#include "policy/explain.h"
#include "verbs/describe.h"

namespace rdmashim::broker {

using policy::Key;
using policy::Need;
using verbs::Role;

namespace {

Json ArgumentsOf(const verbs::Request& request) {
  Json arguments = Json::object();
  verbs::ForEachShown(request, [&](const verbs::Param& param, verbs::Bytes value) {
    verbs::Text text;
    verbs::DescribeValue(text, param, value);
    const bool number = param.format == verbs::Format::kDecimal;
    arguments[param.name.c_str()] = number ? Json(verbs::Load<int64_t>(value)) : Json(text.view());
  });
  return arguments;
}

}  // namespace

Vetting::Vetting(const Call& call, std::string command, Json arguments)
    : call_(call), command_(std::move(command)), arguments_(std::move(arguments)) {}

Result Vetting::OfRequest(const Call& call, Decoder decode, const grant::GrantedDevice* device,
                          const std::function<Result(Vetting&)>& serve) {
  Vetting vetting(call, "request", nullptr);
  vetting.Decode(decode);
  if (device != nullptr && vetting.decoded_) {
    // Libraries make a context and a PD on every device, just to look at it.
    const verbs::Resource made = vetting.request_.command->creates;
    vetting.RequireKept(*device,
                        made == verbs::Resource::kNone || made == verbs::Resource::kContext ||
                            made == verbs::Resource::kPd || verbs::IsDmabufProbe(vetting.request_));
  }
  return vetting.Finish(vetting.refused() ? 0 : serve(vetting));
}

void Vetting::Decode(Decoder decode) {
  // The one read of the program's bytes.
  protocol::Slot& mailbox = call_.mailbox();
  const size_t size =
      std::min<size_t>(std::atomic_ref(mailbox.request_bytes).load(), mailbox.request.size());
  bytes_.assign(mailbox.request.begin(), mailbox.request.begin() + size);

  if (const verbs::DecodeError error = decode(bytes_, request_)) {
    verbs::Text text;
    silent_ = error.reason == nullptr;
    if (!silent_) verbs::DescribeError(text, error);
    Reject(error.error, std::string(text.view()));
    return;
  }
  decoded_ = true;
  policy::RequestedFeatures wants(call_.sandbox.config.rules, request_);
  // These rights are the kernel's idea, and in enforce mode have been narrowed to the policy's.
  const bool modifies_qp = request_.FindParam(Role::kQkey) != nullptr;
  if (modifies_qp && call_.session->WasProposed(request_.Number(Role::kAccess).value_or(0))) {
    wants.rights = 0;
  }
  silent_ = verbs::IsDmabufProbe(request_);
  wants.ForEachNeed([&](const Need& need) { Require(need); });
}

bool Vetting::Cares(Key key) const {
  return call_.sandbox.config.sees_all() || call_.sandbox.config.policy.Has(key);
}

void Vetting::Require(const Need& need) { Require(need, call_.sandbox.config.policy.Allows(need)); }

void Vetting::RequireDevice(const grant::GrantedDevice& device, bool probe, int error) {
  RequireKept(copies_.emplace_front(device), probe, error);
}

void Vetting::RequireKept(const grant::GrantedDevice& device, bool probe, int error) {
  device_ = &device;
  Require({.key = Key::kDevices,
           .device = device.name,
           .pci_address = device.pci_address,
           .probe = probe,
           .error = error},
          device.granted);
}

void Vetting::Require(const Need& need, bool allowed) {
  needs_.push_back(need);
  if (allowed || refused()) return;
  const bool enforced = call_.sandbox.config.policy.enforce() || policy::RowOf(need.key).IsFixed();
  if (!enforced && (need.probe || verdict_ != audit::Verdict::kAllowed)) return;
  verdict_ = enforced ? audit::Verdict::kRefused : audit::Verdict::kWouldRefuse;
  cause_ = need;
  silent_ |= need.probe;
}

Result Vetting::Reject(int error, std::string reason) {
  if (!refused()) reason_ = std::move(reason);
  Require({.key = Key::kProtocol, .error = error}, false);
  return refusal();
}

Result Vetting::RejectAsDirect() {
  return Reject(EACCES, "it was made directly; call libc's ioctl, with librdmashim.so preloaded");
}

audit::Event Vetting::MakeEvent(const audit::Identity& who) const {
  audit::Event event = {.who = who, .command = command_};
  if (decoded_) {
    event.command = request_.command->name.view();
    event.arguments = ArgumentsOf(request_);
  } else if (arguments_.is_object()) {
    event.arguments = arguments_;
  }
  if (device_ != nullptr) event.device = device_->name;
  event.needs = needs_;
  event.verdict = verdict_;
  event.variant = variant_;
  if (verdict_ != audit::Verdict::kAllowed) {
    event.cause = cause_;
    event.reason = cause_.key == Key::kProtocol
                       ? reason_
                       : policy::Explain(call_.sandbox.config.policy, cause_);
  }
  return event;
}

bool Vetting::recorded() const {
  return !silent_ &&
         (verdict_ != audit::Verdict::kAllowed || call_.sandbox.config.policy.audit_all());
}

Result Vetting::Finish(Result result) {
  const Config& config = call_.sandbox.config;
  if (config.learning && !refused()) call_.sandbox.auditor.Learn(needs_);
  if (recorded()) {
    const audit::Identity who =
        call_.session ? call_.session->identity() : audit::Identity::Of(call_.notification.thread);
    audit::Event event = MakeEvent(who);
    // The shim's word, which counts only where there is no audit log.
    if (refused() && call_.session && config.early_check()) {
      event.count += std::atomic_ref(call_.mailbox().refused_early).exchange(0);
    }
    call_.LeaveMessage(call_.sandbox.auditor.Record(event));
  }
  return refused() ? refusal() : result;
}

}  // namespace rdmashim::broker
