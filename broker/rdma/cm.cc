#include "broker/rdma/cm.h"

#include <ifaddrs.h>
#include <linux/capability.h>
#include <netinet/in.h>

#include <algorithm>

#include "absl/time/clock.h"
#include "broker/rdma/cm_needs.h"
#include "broker/rdma/faults.h"
#include "broker/rdma/request_needs.h"
#include "broker/session/caller_namespaces.h"
#include "protocol/call.h"
#include "tenancy/restrack.h"
#include "verbs/describe.h"

namespace rdmashim::broker {
namespace {

using policy::Needs;
using policy::Verdict;
using verbs::CmKey;
using verbs::Request;
using verbs::Role;

// Whether its id has got a device and addresses that the program did not name.
bool GivesAddresses(const rdma_ucm_event_resp& event) {
  return event.event == cm_event::kConnectRequest || event.event == cm_event::kAddressResolved;
}

std::string Show(const __kernel_sockaddr_storage& sockaddr) {
  Text text;
  verbs::DescribeValue(text, {.name = "", .format = verbs::Format::kSockaddr},
                       verbs::BytesOf(sockaddr));
  return std::string(text.view());
}

bool ChangesConnectedIds(const Request& request) {
  constexpr auto kCommands = std::to_array<uint32_t>(
      {RDMA_USER_CM_CMD_CONNECT, RDMA_USER_CM_CMD_ACCEPT, RDMA_USER_CM_CMD_DISCONNECT,
       RDMA_USER_CM_CMD_MIGRATE_ID, RDMA_USER_CM_CMD_DESTROY_ID});
  return std::ranges::count(kCommands, request.command->key.id) != 0;
}

// Whether the command never waits for firmware or for a callback.
bool IsQuick(const Request& request) {
  constexpr auto kCommands = std::to_array<uint32_t>(
      {RDMA_USER_CM_CMD_CREATE_ID, RDMA_USER_CM_CMD_GET_EVENT, RDMA_USER_CM_CMD_QUERY,
       RDMA_USER_CM_CMD_QUERY_ROUTE, RDMA_USER_CM_CMD_INIT_QP_ATTR, RDMA_USER_CM_CMD_SET_OPTION});
  return std::ranges::count(kCommands, request.command->key.id) != 0;
}

bool OnlyAsks(const Request& request) {
  return request.Is(CmKey(RDMA_USER_CM_CMD_QUERY)) ||
         request.Is(CmKey(RDMA_USER_CM_CMD_QUERY_ROUTE)) ||
         request.Is(CmKey(RDMA_USER_CM_CMD_INIT_QP_ATTR));
}

// A wait that a signal has restarted looks the fd up again, as the kernel's does.
std::shared_ptr<CmFile> FileOf(const Call& call) {
  if (call.operand == protocol::kFileOfWait) {
    if (auto file = call.session->event_waits().FileThatWoke(call.notification.thread)) return file;
  }
  return call.session->Find(call.fd).cm;
}

// Edits the broker's copy, before it is judged.
void SetSource(DecodedRequest& decoded, verbs::Bytes source) {
  if (source.empty()) return;
  std::ranges::copy(source, decoded.Editable(*decoded.request.Read(Role::kSource)).begin());
  if (decoded.request.Is(CmKey(RDMA_USER_CM_CMD_RESOLVE_ADDR))) {
    verbs::Store(std::span(decoded.bytes)
                     .subspan(sizeof(rdma_ucm_cmd_hdr) + offsetof(rdma_ucm_resolve_addr, src_size)),
                 static_cast<uint16_t>(source.size()));
  }
}

}  // namespace

class CmService::Facts : public CmFacts {
 public:
  Facts(CmService& service, CmChannel channel, pid_t caller)
      : service_(service), channel_(channel), caller_(caller) {}

  // For an observed caller, which has asked the kernel about the one id that matters.
  Facts(CmService& service, const CmAddresses& told, pid_t caller)
      : service_(service), told_(told), caller_(caller) {}

  Result Query(uint32_t id, CmAddresses& addresses) const override {
    if (told_) addresses = *told_;
    if (told_) return 0;
    return channel_.Query(id, addresses);
  }

  Result TryBind(verbs::Bytes sockaddr, CmAddresses& addresses) const override {
    return CmChannel::TryBind(sockaddr, addresses);
  }

  [[nodiscard]] bool HasTypeOfService(uint32_t id) const override {
    const MutexLock lock(service_.ids_.tos_mutex);
    return service_.ids_.with_tos.contains(id);
  }

  [[nodiscard]] bool OwnsQp(const CmAddresses& id, uint32_t qp_number) const override {
    const auto qp = tenancy::Restrack().FindQp(id.ibdev_index, id.port_num, qp_number);
    const absl::StatusOr<Credentials> creator = Credentials::Read(qp ? qp->creator : 0);
    return creator.ok() &&
           std::ranges::count(service_.sessions_.All(), creator->process, &Session::process) != 0;
  }

  [[nodiscard]] bool OnlyBrokerMayBindLowPorts() const override {
    return OnlyBrokerHas(CAP_NET_BIND_SERVICE, caller_);
  }

  [[nodiscard]] bool CallerSharesNetwork() const override { return SharesNetwork(caller_); }

  [[nodiscard]] std::vector<std::vector<std::byte>> LocalAddresses(int family) const override {
    std::vector<std::vector<std::byte>> addresses;
    ifaddrs* first = nullptr;
    if ((family != AF_INET && family != AF_INET6) || getifaddrs(&first) != 0) return addresses;
    const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
    const size_t size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    for (const ifaddrs* one = first; one != nullptr; one = one->ifa_next) {
      if (one->ifa_addr == nullptr || one->ifa_addr->sa_family != family) continue;
      const auto* bytes = reinterpret_cast<const std::byte*>(one->ifa_addr);
      addresses.emplace_back(bytes, bytes + size);
    }
    return addresses;
  }

 private:
  CmService& service_;
  CmChannel channel_ = {-1};
  std::optional<CmAddresses> told_;
  pid_t caller_;
};

Result CmService::Run(const Call& call) {
  const std::shared_ptr<CmFile> file = FileOf(call);
  if (file == nullptr) return -protocol::kUnknownFile;
  const CmChannel channel = {file->fd()};

  const Facts facts(*this, channel, call.notification.thread);
  DecodedRequest decoded = Decode(call.mailbox(), verbs::DecodeCm);
  if (call.is_polled() && AsksAboutCaller(decoded)) return -EINTR;
  CmPaths paths(context_, facts, *call.session);
  if (context_.sets_paths && !decoded.error && CmPaths::Concerns(decoded.request))
    SetPaths(paths, channel, decoded);
  if (!decoded.error) SetSource(decoded, SourceForLoopback(context_, facts, decoded.request));
  const Request& request = decoded.request;
  // Lock the id until the command has run, so that no other thread can change it after the verdict,
  // or destroy it and have its number reused.
  std::optional<KeyedLock<LockRank::kCmId>> same_id;
  if (!decoded.error && (WatchesCmId(context_, request) || ChangesConnectedIds(request))) {
    same_id.emplace(ids_.locks, *request.Number(Role::kHandle));
  }
  Needs needs = RequestNeeds(context_.rules, decoded, nullptr, false);
  context_.Collect(
      needs, [&] { return CmNeeds(context_, facts, request); },
      [&]() -> Needs&& { return std::move(paths.edits().needs); });
  const Verdict verdict = policy::Judge(context_.layers, needs);
  std::optional<rdma_ucm_event_resp> event;
  const Result result =
      verdict.runs() ? Execute(call, request, channel, paths, event) : verdict.error;
  if (result == 0 && ChangesConnectedIds(request)) NoteConnection(call, request, facts, file);
  same_id.reset();
  if (const auto id = decoded.error ? std::nullopt : request.Number(Role::kHandle);
      id && !OnlyAsks(request))
    ids_.answers.TakeBack(static_cast<uint32_t>(*id));
  if (event) GiveAnswers(call, *file, facts, *event);
  if (call.operand == protocol::kFileOfWait && result == 0) {
    call.session->event_waits().End(call.notification.thread);
  }
  if (!paths.edits().list().empty())
    edit_log_.Record(call, request.command->name.c_str(), "", paths.edits());
  recorder_.Record(call, std::move(needs), verdict, [&] { return Describe(decoded); });
  if (paths.edits().fault && !verdict.refused()) {
    recorder_.Explain(call, sessions_.history(), "an rdma_cm connection", "",
                      std::move(paths.edits().fault));
  }
  if (verdict.runs() && result < 0) ExplainFailure(call, request, static_cast<int>(-result));
  if (event) ExplainEvent(call, facts, *event);
  return result;
}

void CmService::GiveAnswers(const Call& call, const CmFile& file, const Facts& facts,
                            const rdma_ucm_event_resp& event) {
  const std::span<const CmQuestion> questions = QuestionsAfter(event.event);
  if (questions.empty() || context_.layers.settings().audit_all())
    return ids_.answers.TakeBack(event.id);
  MutexLock lock(ids_.tos_mutex);
  // For a UD id, asking for a proposal settles its Q_Key. An incoming id does not show its type.
  const bool may_be_for_datagrams =
      event.event == cm_event::kConnectRequest && !ids_.for_datagrams.empty();
  lock.unlock();
  std::optional<bool> may_query;
  const auto ask = [&](const CmQuestion& question, std::span<std::byte> response) {
    const bool proposes = question.command == RDMA_USER_CM_CMD_INIT_QP_ATTR;
    if (!proposes && !may_query) may_query = MayQuery(context_, facts, event.id);
    if ((proposes ? may_be_for_datagrams : !*may_query) ||
        CmChannel{file.fd()}.Ask(event.id, question, response.data()) != 0)
      return false;
    if (!proposes) return true;
    NarrowRights(*call.session, response);
    return !context_.sets_paths ||
           question.argument != static_cast<uint32_t>(verbs::QpState::kRtr) ||
           CmPaths(context_, facts, *call.session).EditProposalAhead(event.id, response);
  };
  ids_.answers.Give({call.session, call.fd, file.tag()}, event.id, questions, ask);
}

void CmService::SetPaths(CmPaths& paths, CmChannel channel, DecodedRequest& decoded) {
  SetSource(decoded, paths.SourceFor(decoded.request));
  const std::optional<uint8_t> type_of_service = paths.EditRequest(decoded);
  if (!type_of_service) return;
  const auto id = static_cast<uint32_t>(*decoded.request.Number(Role::kHandle));
  const MutexLock lock(ids_.tos_mutex);
  const Result result = channel.SetTypeOfService(id, *type_of_service);
  if (result == 0) ids_.with_tos.insert(id);
  if (result != 0) paths.edits().Fail(static_cast<int>(-result), std::nullopt);
}

void CmService::ExplainFailure(const Call& call, const Request& request, int error) {
  const bool resolves = request.Is(CmKey(RDMA_USER_CM_CMD_RESOLVE_ADDR)) ||
                        request.Is(CmKey(RDMA_USER_CM_CMD_RESOLVE_IP));
  const std::optional<verbs::Bytes> address = request.Read(Role::kDestination);
  const auto peer = resolves && address ? verbs::ParseSockaddr(*address) : std::nullopt;
  if (!peer) return;
  recorder_.Explain(call, sessions_.history(), "rdma_resolve_addr", "",
                    FaultOfAddress(peer->gid, error));
}

void CmService::ExplainEvent(const Call& call, const Facts& facts,
                             const rdma_ucm_event_resp& event) {
  constexpr uint32_t kNoSuchService = 8;  // IB_CM_REJ_INVALID_SERVICE_ID
  const bool is_unheard = event.event == cm_event::kRejected && event.status == kNoSuchService;
  CmAddresses id{};
  if ((event.event != cm_event::kAddressError && !is_unheard) || facts.Query(event.id, id) != 0)
    return;
  const auto peer = verbs::ParseSockaddr(verbs::BytesOf(id.dst_addr));
  if (!peer) return;
  if (!is_unheard) {
    return recorder_.Explain(call, sessions_.history(), "rdma_resolve_addr", "",
                             FaultOfAddress(peer->gid, -static_cast<int>(event.status)));
  }
  // Many clients try until their server is up, so this gets no line.
  sessions_.history().NoteFailure(
      *call.session->owner(), "",
      {control::Cause::kPeerNotReady,
       "rdma_connect failed, as nothing listens at " + Show(id.dst_addr),
       "start the server first, or check its address and port", true});
}

Result CmService::Observe(const Call& call) {
  const std::shared_ptr<CmFile> file = call.session->Find(call.fd).cm;
  if (file == nullptr) return -protocol::kUnknownFile;
  auto seen = verbs::Load<protocol::CmSeen>(call.mailbox().response);
  const Facts facts(*this, verbs::Load<CmAddresses>(seen.addresses), call.notification.thread);
  const DecodedRequest decoded = Decode(call.mailbox(), verbs::DecodeCm);
  const Request& request = decoded.request;
  Needs needs = RequestNeeds(context_.rules, decoded, nullptr, false);
  if (!decoded.error) {
    needs.Append(CmNeeds(context_, facts, request));
    if (ChangesConnectedIds(request)) NoteConnection(call, request, facts, file);
    const auto event = verbs::Load<rdma_ucm_event_resp>(seen.response);
    if (request.Is(CmKey(RDMA_USER_CM_CMD_GET_EVENT)) && GivesAddresses(event))
      JudgeEvent(call, facts, event);
    if (request.Is(CmKey(RDMA_USER_CM_CMD_INIT_QP_ATTR)))
      NarrowRights(*call.session, seen.response);
    const MutexLock lock(ids_.tos_mutex);
    NoteId(request, seen.response);
  }
  const Verdict verdict = policy::Judge(context_.layers, needs);
  recorder_.Record(call, std::move(needs), verdict, [&] { return Describe(decoded); });
  return -decoded.error.error;
}

void CmService::NoteConnection(const Call& call, const Request& request, const Facts& facts,
                               const std::shared_ptr<CmFile>& file) {
  const auto id = static_cast<uint32_t>(*request.Number(Role::kHandle));
  ConnectedIds& connected = ids_.connected;
  if (request.Is(CmKey(RDMA_USER_CM_CMD_MIGRATE_ID))) return connected.Move(id, file);
  if (request.Is(CmKey(RDMA_USER_CM_CMD_DISCONNECT))) return connected.Remove(id, "disconnected");
  if (request.Is(CmKey(RDMA_USER_CM_CMD_DESTROY_ID))) return connected.Remove(id, "destroyed");
  sessions_.history().NoteUse();
  CmAddresses addresses{};
  std::ignore = facts.Query(id, addresses);  // it has just connected
  const grant::GrantedDevice device = facts.DeviceOf(context_, addresses);
  connected.Add(id,
                {file, call.session->owner(), absl::Now(), addresses, device.name, device.iwarp,
                 static_cast<uint32_t>(request.Number(Role::kQpNumber).value_or(0) & 0xffffff)});
}

Needs CmService::NeedsOf(const ConnectedId& id) {
  Needs needs;
  if (id.iwarp) needs.Add({.key = policy::Key::kQpTypes, .value = policy::kRc});
  needs.Append(CmIdNeeds(context_, Facts(*this, CmChannel{-1}, getpid()), id.addresses));
  if (id.iwarp && context_.Passes(needs)) needs.Append(TcpPeerNeeds(context_, id.addresses));
  needs.Add({.key = policy::Key::kRdmaCm});
  return needs;
}

Result CmService::Execute(const Call& call, const Request& request, CmChannel channel,
                          CmPaths& paths, std::optional<rdma_ucm_event_resp>& event) {
  std::shared_ptr<CmFile> other;  // where a migrating id is at present
  if (const std::optional<uint64_t> fd = request.Number(Role::kChannel)) {
    other = call.session->Find(static_cast<int>(*fd)).cm;
    if (other == nullptr) return -EINVAL;
  }
  call.session->doorbell_thread().Flush();
  // Keep the response out of the mailbox, where the program could read an event before it is
  // vetted.
  std::vector<std::byte> response(request.FindAttribute(UVERBS_ATTR_CORE_OUT)->wire.len);
  const auto send = [&] { return Send(request, channel, response, other ? other->fd() : -1); };
  Result result = send();
  // The port may be held for a process that has just died, or for a waiter that was cancelled. A
  // bind or a listen that failed leaves the id fit to try again.
  if (result == -EADDRINUSE &&
      (request.Read(Role::kSource) || request.Is(CmKey(RDMA_USER_CM_CMD_LISTEN)))) {
    sessions_.EndExited();
    for (const auto& session : sessions_.All()) session->event_waits().ReleaseClosedFiles();
    result = send();
  }
  if (result != 0 || response.empty()) return result;
  // Its number may be that of an id that went with its file.
  if (request.Is(CmKey(RDMA_USER_CM_CMD_CREATE_ID)))
    ids_.answers.TakeBack(verbs::Load<uint32_t>(response));
  if (request.Is(CmKey(RDMA_USER_CM_CMD_GET_EVENT))) {
    event = verbs::Load<rdma_ucm_event_resp>(response);
    if (WatchesCmIds(context_)) VetEvent(call, channel, response);
    MutexLock lock(ids_.tos_mutex);
    // An incoming connection's id may have the number of one that has gone.
    if (event->event == cm_event::kConnectRequest) ids_.for_datagrams.erase(event->id);
    const bool is_for_datagrams = ids_.for_datagrams.contains(event->id);
    lock.unlock();
    if (context_.sets_paths) paths.EditEvent(response, is_for_datagrams);
  }
  if (request.Is(CmKey(RDMA_USER_CM_CMD_INIT_QP_ATTR))) {
    NarrowRights(*call.session, response);
    paths.EditProposal(response);
  }
  std::ranges::copy(response, call.mailbox().response.begin());
  return 0;
}

// Runs the command, and keeps track of what the kernel does not tell of an id.
Result CmService::Send(const Request& request, CmChannel channel, std::span<std::byte> response,
                       int other_fd) {
  const bool creates = request.Is(CmKey(RDMA_USER_CM_CMD_CREATE_ID));
  std::optional<MayBlock> waiting;
  if (!IsQuick(request)) waiting.emplace();
  if (!creates && !SetsTypeOfService(request)) return channel.Run(request, response, other_fd);
  const MutexLock lock(ids_.tos_mutex);
  const Result result = channel.Run(request, response, other_fd);
  if (result == 0) NoteId(request, response);
  return result;
}

void CmService::NoteId(const Request& request, verbs::Bytes response) {
  if (request.Is(CmKey(RDMA_USER_CM_CMD_CREATE_ID))) {
    const auto id = verbs::Load<uint32_t>(response);
    const auto made =
        verbs::Load<rdma_ucm_create_id>(request.FindAttribute(UVERBS_ATTR_CORE_IN)->payload);
    ids_.with_tos.erase(id);
    ids_.for_datagrams.erase(id);
    if (made.ps == RDMA_PS_IB ? made.qp_type == IB_UVERBS_QPT_UD : made.ps != RDMA_PS_TCP)
      ids_.for_datagrams.insert(id);
  }
  if (SetsTypeOfService(request))
    ids_.with_tos.insert(static_cast<uint32_t>(request.Number(Role::kHandle).value_or(0)));
}

// Returns false for a connection request that is to be turned away.
bool CmService::JudgeEvent(const Call& call, const Facts& facts, const rdma_ucm_event_resp& event) {
  const bool incoming = event.event == cm_event::kConnectRequest;
  CmAddresses id{};
  const bool known = facts.Query(event.id, id) == 0;
  Needs needs = CmIdNeeds(context_, facts, id);
  const Verdict verdict = policy::Judge(context_.layers, needs);
  recorder_.Record(call, std::move(needs), verdict, [&] {
    return Description{incoming ? "cm_connect_request" : "cm_addr_resolved",
                       {{"local", Show(id.src_addr)}, {"peer", Show(id.dst_addr)}}};
  });
  return !incoming || (known && verdict.runs());
}

// The event itself must go through, because the kernel has counted it and librdmacm waits for each
// counted event to be acknowledged.
void CmService::VetEvent(const Call& call, CmChannel channel, std::span<std::byte> response) {
  auto event = verbs::Load<rdma_ucm_event_resp>(response);
  if (!GivesAddresses(event)) return;
  const KeyedLock same_id(ids_.locks, event.id);
  if (JudgeEvent(call, Facts(*this, channel, call.notification.thread), event)) return;
  channel.Reject(event.id);
  event.param = {};
  verbs::Store(response, event);
}

// The kernel proposes every remote right for a connection, and librdmacm passes them to modify_qp.
// Left as they are, they would have that refused, also for a program that only sends and receives.
void CmService::NarrowRights(Session& session, std::span<std::byte> response) const {
  auto attributes = verbs::Load<ib_uverbs_qp_attr>(response);
  attributes.qp_access_flags &= ~forbidden_access_;
  session.NoteProposedAccess(attributes.qp_access_flags);
  verbs::Store(response, attributes);
}

void AwaitCmEvent(const Call& call) {
  const std::shared_ptr<CmFile> file = FileOf(call);
  if (file == nullptr) return call.Reply(-protocol::kUnknownFile);
  call.session->event_waits().Begin(file, call.listener, call.notification);
}

void EndCmWait(const Call& call) {
  call.session->event_waits().End(call.notification.thread);
  call.Reply(0);
}

}  // namespace rdmashim::broker
