#include "broker/serve_cm.h"

#include <endian.h>
#include <linux/capability.h>

#include <algorithm>
#include <cstring>

#include "broker/caller.h"
#include "broker/cm_channel.h"
#include "protocol/call.h"
#include "verbs/address.h"

namespace rdmashim::broker {
namespace {

using verbs::CmKey;
using verbs::Request;
using verbs::Role;

constexpr uint16_t kFirstUnprivilegedPort = 1024;
constexpr uint32_t kConnectRequestEvent = 4;  // enum rdma_cm_event_type

// The commands that send through the id's device.
constexpr auto kNeedDevice = std::to_array<uint32_t>({
    RDMA_USER_CM_CMD_RESOLVE_ROUTE,
    RDMA_USER_CM_CMD_CONNECT,
    RDMA_USER_CM_CMD_ACCEPT,
    RDMA_USER_CM_CMD_JOIN_IP_MCAST,
    RDMA_USER_CM_CMD_JOIN_MCAST,
});

bool IsOnHiddenDevice(const Call& call, const rdma_ucm_query_addr_resp& addresses) {
  return addresses.port_num != 0 &&
         !call.sandbox.config.grant.HasGuid(be64toh(addresses.node_guid));
}

// Each check returns 0, or the refusal.

Result CheckSource(const Call& call, const Request& request) {
  const verbs::Bytes sockaddr = request.Read(Role::kSource).value_or(verbs::Bytes{});
  const std::optional<verbs::Endpoint> source = verbs::ParseSockaddr(sockaddr);
  if (!source) return 0;
  if (source->port != 0 && source->port < kFirstUnprivilegedPort &&
      WouldLend(CAP_NET_BIND_SERVICE, call.ticket.thread)) {
    return -EACCES;
  }
  if (!call.sandbox.config.grant.restricted() || source->IsAny()) return 0;
  // A bind cannot be undone, so it is rehearsed.
  rdma_ucm_query_addr_resp addresses{};
  if (const Result result = CmChannel::TryBind(sockaddr, addresses); result != 0) return result;
  return IsOnHiddenDevice(call, addresses) ? call.Refuse({policy::Rule::kDevices}, request) : 0;
}

// An id that has landed on a hidden device can only be destroyed. librdmacm then reports a failed
// address resolution, or drops the connection request, by itself.
Result CheckId(const Call& call, const Request& request, CmChannel channel, uint32_t id) {
  if (request.Is(CmKey(RDMA_USER_CM_CMD_DESTROY_ID)) ||
      request.Is(CmKey(RDMA_USER_CM_CMD_LEAVE_MCAST))) {  // whose id is a group's
    return 0;
  }
  rdma_ucm_query_addr_resp addresses{};
  if (const Result result = channel.Query(id, addresses); result != 0) return result;
  if (IsOnHiddenDevice(call, addresses)) return call.Refuse({policy::Rule::kDevices}, request);
  // Resolution may be under way, and could give it any device before the command runs.
  if (addresses.port_num == 0 && std::ranges::count(kNeedDevice, request.command->key.id) != 0) {
    return -EINVAL;
  }
  return 0;
}

// A listener on the wildcard address hears every device. The event itself must go through, because
// the kernel has counted it and librdmacm waits for each counted event to be acknowledged.
void ScreenEvent(const Call& call, CmChannel channel, std::span<std::byte> response) {
  auto event = verbs::Load<rdma_ucm_event_resp>(response);
  if (event.event != kConnectRequestEvent) return;
  const KeyedMutex::Lock lock(call.sandbox.cm_ids, event.id);
  rdma_ucm_query_addr_resp addresses{};
  if (channel.Query(event.id, addresses) == 0 && !IsOnHiddenDevice(call, addresses)) return;
  channel.Reject(event.id);
  event.param = {};
  std::memcpy(response.data(), &event, std::min(sizeof event, response.size()));
}

// The kernel proposes remote rights for every connection, and librdmacm passes them to modify_qp.
void NarrowRights(const policy::Rules& rules, std::span<std::byte> response) {
  auto attributes = verbs::Load<ib_uverbs_qp_attr>(response);
  attributes.qp_access_flags &= ~rules.ForbiddenAccess();
  std::memcpy(response.data(), &attributes, std::min(sizeof attributes, response.size()));
}

}  // namespace

Result RunCm(const Call& call) {
  const std::shared_ptr<CmFile> file = call.session->Find(call.fd).cm;
  if (file == nullptr) return -protocol::kUnknownFile;
  const VettedRequest vetted(call, verbs::DecodeCm);
  if (vetted.refusal() != 0) return vetted.refusal();
  const Request& request = vetted.request();
  const bool restricted = call.sandbox.config.grant.restricted();
  const CmChannel channel{file->fd()};

  std::shared_ptr<CmFile> other;  // where a migrating id is at present
  if (const std::optional<uint64_t> fd = request.Number(Role::kChannel)) {
    other = call.session->Find(static_cast<int>(*fd)).cm;
    if (other == nullptr) return -EINVAL;
  }

  if (const Result refusal = CheckSource(call, request); refusal != 0) return refusal;
  // Held until the command has run, so that the id cannot be destroyed and its number reused.
  std::optional<KeyedMutex::Lock> lock;
  if (const std::optional<uint64_t> id = request.Number(Role::kHandle); id && restricted) {
    lock.emplace(call.sandbox.cm_ids, *id);
    const CmChannel holder{other ? other->fd() : file->fd()};
    const Result refusal = CheckId(call, request, holder, static_cast<uint32_t>(*id));
    if (refusal != 0) return refusal;
  }

  call.session->ringer().Flush();
  // Private until it has been screened.
  std::vector<std::byte> response(request.FindAttribute(UVERBS_ATTR_CORE_OUT)->wire.len);
  const Result result = channel.Run(request, response, other ? other->fd() : -1);
  if (result != 0 || response.empty()) return result;
  if (request.Is(CmKey(RDMA_USER_CM_CMD_GET_EVENT)) && restricted) {
    ScreenEvent(call, channel, response);
  }
  if (request.Is(CmKey(RDMA_USER_CM_CMD_INIT_QP_ATTR))) {
    NarrowRights(call.sandbox.config.policy.rules, response);
  }
  std::ranges::copy(response, call.mailbox().response.begin());
  return 0;
}

void AwaitCmEvent(const Call& call) {
  // If another thread has just closed the fd, the call stays blocked, as the kernel's would.
  if (const std::shared_ptr<CmFile> file = call.session->Find(call.fd).cm) {
    file->ReplyWhenReadable(call.sandbox.listener, call.ticket);
  }
}

}  // namespace rdmashim::broker
