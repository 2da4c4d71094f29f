#include "broker/rdma/request_needs.h"

#include <linux/capability.h>
#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include "absl/strings/match.h"
#include "base/credentials.h"
#include "base/files.h"
#include "broker/rdma/objects/qp.h"
#include "broker/session/caller_namespaces.h"
#include "host/port.h"
#include "verbs/describe.h"
#include "verbs/layout.h"
#include "verbs/vendor_ids.h"

namespace rdmashim::broker {
namespace {

policy::Violation WrongRoute() {
  return {EACCES, "it came by the wrong route; use the librdmashim.so of this rdmashim"};
}

// NVIDIA's out-of-tree RDMA core looks for a path's GID in its caller's network namespace.
bool PathsGoByCaller() {
  static const bool is_out_of_tree =
      absl::StrContains(ReadAttribute("/sys/module/ib_core/taint"), 'O');
  return is_out_of_tree;
}

bool HasControlledQkey(const verbs::Request& request) {
  return (request.Number(verbs::Role::kQkey).value_or(0) & verbs::kControlledQkey) != 0;
}

}  // namespace

policy::Needs RequestNeeds(const policy::RequestRules& rules, const DecodedRequest& decoded,
                           const grant::GrantedDevice* device, bool rights_were_proposed) {
  policy::Needs needs;
  if (decoded.error) {
    Text reason;
    if (decoded.error.reason != nullptr) verbs::DescribeError(reason, decoded.error);
    if (decoded.error.reason == nullptr) needs.Silence();
    needs.Add(policy::Violation{decoded.error.error, reason.c_str()});
    return needs;
  }
  const verbs::Request& request = decoded.request;
  policy::RequestedFeatures features(rules, request);
  // rdma_cm proposes every remote right for each connection, and librdmacm hands them to modify_qp.
  // If they counted, audit mode would report, and `learn` would write, rights that the program
  // never asked for. In enforce mode the proposal was cut down to the policy, so none gets past it.
  if (rights_were_proposed) features.rights = 0;
  features.ForEachNeed([&](const policy::Need& need) { needs.Add(need); });
  if (const std::optional<uint64_t> level = request.Number(verbs::Role::kServiceLevel)) {
    needs.Add({.key = policy::Key::kServiceLevels, .value = *level});
  }

  if (verbs::IsDmabufProbe(request)) needs.Silence();
  if (device == nullptr) return needs;
  // Libraries make a context, a PD and a CQ on every device, just to look at it. If those were no
  // probes, `learn` would list every device of the host. A CQ is reported where it is not granted.
  // A device that an `apply` has taken away is still open, and nobody goes looking at that.
  using enum verbs::Resource;
  const verbs::Resource made = request.command->creates;
  const bool uses = made == kNone ? request.Is(verbs::vendor::kDevxCreate)
                    : made == kCq ? !device->granted()
                                  : made != kContext && made != kPd;
  const bool lost = device->hidden && (made != kNone || IsModifyQp(request));
  needs.Add(DeviceNeed(*device, (!uses && !lost) || features.probe));
  return needs;
}

policy::Needs SealedRouteNeeds(const verbs::Request& request, uintptr_t address, size_t slot) {
  policy::Needs needs;
  // At any other address the kernel would read bytes that the broker has not judged.
  if (request.command->executor != verbs::Executor::kCaller ||
      address != protocol::TailAddress(slot) - verbs::HeaderToBoundary(request)) {
    needs.Add(WrongRoute());
  } else if (verbs::HeadBytes(request) > protocol::kSealedBytes) {
    needs.Fail(-E2BIG);
  }
  return needs;
}

policy::Needs BrokerRouteNeeds(const verbs::Request& request, uint32_t driver, pid_t thread) {
  policy::Needs needs;
  if (request.header.driver_id != driver) {
    needs.Fail(-EINVAL);
  } else if (request.command->executor != verbs::Executor::kBroker &&
             !verbs::IsSharedDoorbell(request)) {
    // A command meant for the caller may hold addresses and fds, which the kernel would take for
    // the broker's.
    needs.Add(WrongRoute());
  } else if (HasControlledQkey(request) && OnlyBrokerHas(CAP_NET_RAW, thread)) {
    needs.Fail(-EPERM);
  } else if (verbs::OutputBytes(request) > protocol::kResponseBytes) {
    needs.Fail(-E2BIG);
  }
  return needs;
}

policy::Needs NetworkNeeds(const verbs::Request& request, const host::RdmaDevice& device,
                           pid_t thread) {
  policy::Needs needs;
  if (!PathsGoByCaller()) return needs;
  request.ForEach(verbs::Role::kPath, [&](const verbs::Param& param, verbs::Bytes value) {
    const host::Port port(device, verbs::ParsePath(param, value).port);
    if (!port.IsInfiniBand() && !SharesNetwork(thread))
      needs.Add(policy::Violation{ENODEV, kOtherNetwork});
  });
  return needs;
}

bool AsksAboutCaller(const DecodedRequest& decoded) {
  const verbs::Request& request = decoded.request;
  return decoded.error || request.command->creates != verbs::Resource::kNone ||
         request.Is(verbs::vendor::kDevxCreate) || HasControlledQkey(request) ||
         (PathsGoByCaller() && request.FindParam(verbs::Role::kPath) != nullptr) ||
         request.Is(verbs::CmKey(RDMA_USER_CM_CMD_CREATE_ID)) ||
         request.FindParam(verbs::Role::kSource) != nullptr;
}

}  // namespace rdmashim::broker
