#include "broker/serve/cm.h"

#include <linux/capability.h>

#include <algorithm>

#include "base/credentials.h"
#include "broker/stages/cm_needs.h"
#include "protocol/call.h"
#include "verbs/describe.h"

namespace rdmashim::broker {
namespace {

using verbs::CmKey;
using verbs::Request;
using verbs::Role;

constexpr uint16_t kFirstUnprivilegedPort = 1024;

// enum rdma_cm_event_type
constexpr uint32_t kAddressResolvedEvent = 0;
constexpr uint32_t kConnectRequestEvent = 4;

bool WouldLendLowPort(const Call& call, const Request& request) {
  const std::optional<verbs::Endpoint> source =
      verbs::ParseSockaddr(request.Read(Role::kSource).value_or(verbs::Bytes{}));
  return source && source->port != 0 && source->port < kFirstUnprivilegedPort &&
         WouldLend(CAP_NET_BIND_SERVICE, call.notification.thread);
}

// Libraries open the node and make an id whether or not they will use it, so the rule applies to
// what gives an id an address. librdmacm also binds one to nothing in particular, to see if AF_IB
// works.
void RequireCm(Vetting& vetting) {
  const Request& request = vetting.request();
  const std::optional<verbs::Bytes> source = request.Read(Role::kSource);
  const bool reaches_out =
      request.Read(Role::kDestination) || request.Is(CmKey(RDMA_USER_CM_CMD_LISTEN));
  if (!reaches_out && !source) return;
  const verbs::Endpoint bound =
      verbs::ParseSockaddr(source.value_or(verbs::Bytes{})).value_or(verbs::Endpoint{});
  vetting.Require(
      {.key = policy::Key::kRdmaCm,
       .probe = !reaches_out && verbs::Load<sa_family_t>(*source) == AF_IB && bound.IsAny()});
}

std::string Show(const __kernel_sockaddr_storage& sockaddr) {
  verbs::Text text;
  verbs::DescribeValue(text, {.name = "", .format = verbs::Format::kSockaddr},
                       verbs::BytesOf(sockaddr));
  return std::string(text.view());
}

// These two events are where an id gets a device and addresses that the program did not name. The
// event itself must go through, because the kernel has counted it and librdmacm waits for each
// counted event to be acknowledged.
void ScreenEvent(const Call& call, CmChannel channel, std::span<std::byte> response) {
  auto event = verbs::Load<rdma_ucm_event_resp>(response);
  const bool incoming = event.event == kConnectRequestEvent;
  if (!incoming && event.event != kAddressResolvedEvent) return;
  const KeyedMutex::Lock lock(call.sandbox.cm_ids, event.id);
  rdma_ucm_query_addr_resp id{};
  const bool known = channel.Query(event.id, id) == 0;

  Vetting vetting(call, incoming ? "cm_connect_request" : "cm_addr_resolved",
                  {{"local", Show(id.src_addr)}, {"peer", Show(id.dst_addr)}});
  RequireForId(vetting, id);
  if ((vetting.Finish() == 0 && known) || !incoming) return;
  channel.Reject(event.id);
  event.param = {};
  verbs::Store(response, event);
}

// The kernel proposes remote rights for every connection, and librdmacm passes them to modify_qp.
void NarrowRights(const Call& call, std::span<std::byte> response) {
  const policy::Policy& policy = call.sandbox.config.policy;
  auto attributes = verbs::Load<ib_uverbs_qp_attr>(response);
  if (policy.enforce()) attributes.qp_access_flags &= ~policy.FlatRules().ForbiddenAccess();
  call.session->Propose(attributes.qp_access_flags);
  verbs::Store(response, attributes);
}

// Runs the command, and keeps track of which ids have a type of service.
Result Send(const Call& call, const Request& request, CmChannel channel,
            std::span<std::byte> response, int other_fd) {
  const bool creates = request.Is(CmKey(RDMA_USER_CM_CMD_CREATE_ID));
  if (!creates && !SetsTypeOfService(request)) return channel.Run(request, response, other_fd);
  const std::lock_guard lock(call.sandbox.classed_ids_mutex);
  const Result result = channel.Run(request, response, other_fd);
  if (result == 0 && creates) call.sandbox.classed_ids.erase(verbs::Load<uint32_t>(response));
  if (result == 0 && !creates) {
    call.sandbox.classed_ids.insert(
        static_cast<uint32_t>(request.Number(Role::kHandle).value_or(0)));
  }
  return result;
}

Result Run(Vetting& vetting, CmChannel channel) {
  const Call& call = vetting.call();
  const Request& request = vetting.request();
  const bool watched = WatchesCm(call.sandbox.config);
  RequireCm(vetting);
  if (WouldLendLowPort(call, request)) return -EACCES;

  std::shared_ptr<CmFile> other;  // where a migrating id is at present
  if (const std::optional<uint64_t> fd = request.Number(Role::kChannel)) {
    other = call.session->Find(static_cast<int>(*fd)).cm;
    if (other == nullptr) return -EINVAL;
  }

  // Held until the command has run, so that the id cannot change, or be destroyed and its number
  // reused.
  std::optional<KeyedMutex::Lock> lock;
  if (const std::optional<uint64_t> id = request.Number(Role::kHandle); id && watched) {
    lock.emplace(call.sandbox.cm_ids, *id);
    if (const Result result = RequireForCommand(vetting, channel); result != 0) return result;
  }
  if (vetting.refused()) return vetting.refusal();

  call.session->doorbell_thread().Flush();
  // Private until it has been screened.
  std::vector<std::byte> response(request.FindAttribute(UVERBS_ATTR_CORE_OUT)->wire.len);
  const auto send = [&] {
    return Send(call, request, channel, response, other ? other->fd() : -1);
  };
  Result result = send();
  // The port may be held for a process that has just died. A bind or a listen that failed leaves
  // the id fit to try again.
  if (result == -EADDRINUSE &&
      (request.Read(Role::kSource) || request.Is(CmKey(RDMA_USER_CM_CMD_LISTEN)))) {
    call.sandbox.sessions.EndExited();
    result = send();
  }
  if (result != 0 || response.empty()) return result;
  if (request.Is(CmKey(RDMA_USER_CM_CMD_GET_EVENT)) && watched) {
    ScreenEvent(call, channel, response);
  }
  if (request.Is(CmKey(RDMA_USER_CM_CMD_INIT_QP_ATTR))) NarrowRights(call, response);
  std::ranges::copy(response, call.mailbox().response.begin());
  return 0;
}

}  // namespace

Result RunCm(const Call& call) {
  const std::shared_ptr<CmFile> file = call.session->Find(call.fd).cm;
  if (file == nullptr) return -protocol::kUnknownFile;
  return Vetting::OfRequest(call, verbs::DecodeCm, nullptr,
                            [&](Vetting& vetting) { return Run(vetting, {file->fd()}); });
}

void AwaitCmEvent(const Call& call) {
  // If another thread has just closed the fd, the call stays blocked, as the kernel's would.
  if (const std::shared_ptr<CmFile> file = call.session->Find(call.fd).cm) {
    file->ReplyWhenReadable(call.listener, call.notification);
  }
}

}  // namespace rdmashim::broker
