// libFuzzer targets for all that reads a program's or a tenant's bytes. One binary has them all,
// and $RDMASHIM_FUZZ picks one.
#include <fcntl.h>
#include <fuzzer/FuzzedDataProvider.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>

#include <cstdlib>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "audit/derive.h"
#include "audit/flows.h"
#include "audit/replay.h"
#include "base/fd_passing.h"
#include "base/files.h"
#include "base/log.h"
#include "broker/nvidia/export.h"
#include "broker/nvidia/gpu.h"
#include "broker/nvidia/gpu_needs.h"
#include "broker/rdma/request_needs.h"
#include "broker/state/configure.h"
#include "broker/state/sandbox.h"
#include "cli/metrics.h"
#include "cli/status_report.h"
#include "diagnose/diagnose.h"
#include "diagnose/records.h"
#include "libshim/visibility.h"
#include "nvidia/escapes.h"
#include "oci/spec.h"
#include "policy/cut.h"
#include "policy/explain.h"
#include "policy/hosts.h"
#include "policy/layers.h"
#include "policy/reader.h"
#include "relay/messages.h"
#include "relay/selectors.h"
#include "sysfs_overlay/netlink_view.h"
#include "verbs/describe.h"
#include "verbs/firmware.h"
#include "verbs/layout.h"
#include "verbs/legacy.h"

namespace rdmashim {
namespace {

using Target = void (*)(std::string_view input);

void Check(bool holds) {
  if (!holds) std::abort();
}

verbs::Bytes BytesIn(std::string_view input) { return std::as_bytes(std::span(input)); }

void Judge(const verbs::Request& request) {
  Text text;
  verbs::Describe(text, request);
  std::ignore =
      policy::FirstRefused({.remote_access = 0, .reserved_begin = 1, .reserved_end = 9}, request);
}

void Verbs(std::string_view input) {
  verbs::Builder converted(0, 0, 0);
  std::ignore = verbs::ConvertWrite(BytesIn(input), RDMA_DRIVER_MLX5, converted);
  verbs::Request request;
  if (verbs::DecodeVerbs(BytesIn(input), request)) return;
  Judge(request);
  // Exactly as much room as it says that it needs.
  std::vector<std::byte> head(verbs::HeadBytes(request));
  verbs::WriteHead(request, head, protocol::TailAddress(0));
}

// A command that can be vetted must not depend on bytes that it lacks, which firmware could read.
void Firmware(std::string_view input) {
  Text text;
  verbs::DescribeValue(text, {.name = "", .format = verbs::Format::kInbox}, BytesIn(input));
  std::ignore = verbs::Inbox::ParseQueriedQp(BytesIn(input));
  if (verbs::Inbox::Parse(BytesIn(input)).fault != nullptr) return;
  const std::string longer = std::string(input) + std::string(verbs::kQpBoxBytes, '\xff');
  Text same;
  verbs::DescribeValue(same, {.name = "", .format = verbs::Format::kInbox}, BytesIn(longer));
  Check(text.view() == same.view() && input[4] == 0 && input[5] == 0);

  // Writing back the paths that were read must change nothing.
  std::vector<std::byte> bytes(BytesIn(input).begin(), BytesIn(input).end());
  const verbs::Inbox inbox = verbs::Inbox::Parse(BytesIn(input));
  for (size_t which = 0; const verbs::FirmwarePath& path : inbox.paths)
    verbs::StoreFirmwarePath(which++, path, bytes);
  Check(std::ranges::equal(bytes, BytesIn(input)));
}

void Cm(std::string_view input) {
  verbs::Request request;
  if (!verbs::DecodeCm(BytesIn(input), request)) Judge(request);
}

// A real sandbox that records everything. No listener is behind it.
broker::Generation& TheSandbox() {
  static broker::Sandbox& sandbox = *[] {
    SetLogLevel(LogLevel::kError);
    const policy::Policy policy =
        policy::ParsePolicy(
            "accept = 'nvidia_driver'\naudit = {file = '/dev/null', record = 'all'}\n"
            "gpu.capabilities = 'compute'\nrdma.remote_access = 'read'",
            "")
            .value();
    const broker::Scope scope = {broker::kContainer, {.nodes = std::vector<host::HostNode>()}};
    return new broker::Sandbox("fuzz", broker::Configure({policy::Layers(policy)}, scope).value(),
                               audit::OpenAuditLog(policy).value(), Json::object(), {}, {});
  }();
  return *sandbox.base()->Current();
}

broker::Call MakeCall(uint64_t operand) {
  static const auto listener = std::make_shared<const broker::Listener>(UniqueFd());
  static const auto session =
      TheSandbox().resources.sessions.Start({audit::Identity::Of(getpid()), nullptr, 0}).value();
  return {listener, {gettid(), 0}, -1, operand, session, 0};
}

void Mailbox(std::string_view input) {
  const broker::Call call = MakeCall(0);
  FuzzedDataProvider data(reinterpret_cast<const uint8_t*>(input.data()), input.size());
  protocol::Slot& slot = call.mailbox();
  slot.request_bytes = data.ConsumeBool() ? data.ConsumeIntegral<uint32_t>() : input.size();
  slot.refused_early = data.ConsumeIntegral<uint32_t>();
  protocol::Doorbells& doorbells = call.session->mailbox().doorbells;
  doorbells.pending = data.ConsumeIntegral<uint32_t>();
  doorbells.entries[0] = data.ConsumeIntegral<uint64_t>();
  input.copy(reinterpret_cast<char*>(slot.request.data()), slot.request.size());
  call.session->doorbell_thread().Flush();
  const broker::Generation& sandbox = TheSandbox();
  for (const auto decoder : {verbs::DecodeVerbs, verbs::DecodeCm}) {
    const broker::DecodedRequest decoded = broker::Decode(slot, decoder);
    policy::Needs needs = broker::RequestNeeds(sandbox.config.rules, decoded, nullptr, false);
    const policy::Verdict verdict = policy::Judge(sandbox.config.layers(), needs);
    Check(!verdict.runs() || verbs::IsDmabufProbe(decoded.request) ||
          (decoded.request.Number(verbs::Role::kAccess).value_or(0) & verbs::kAccessRemoteWrite) ==
              0);
    sandbox.recorder.Record(call, std::move(needs), verdict,
                            [&] { return broker::Describe(decoded); });
  }
  broker::DecodedRequest decoded = broker::Decode(slot, verbs::DecodeVerbs);
  if (!decoded.error) decoded.Lengthen(UVERBS_ATTR_UHW_IN, 32);
  Check(decoded.error || verbs::HeadBytes(decoded.request) <= protocol::kSealedBytes);
}

// A request, and then its argument.
void Nvidia(std::string_view input) {
  const auto request = verbs::Load<uint32_t>(BytesIn(input));
  std::string argument(input.substr(std::min(input.size(), sizeof request)));
  argument.resize(1 << 14);
  const broker::Config& config = TheSandbox().config;
  broker::VetGpuIoctl(MakeCall(reinterpret_cast<uintptr_t>(argument.data())), request,
                      config.layers(), config.grant.gpus.driver(), TheSandbox().recorder);
  const broker::Call call = MakeCall(request);
  argument.copy(reinterpret_cast<char*>(call.mailbox().request.data()), argument.size());
  call.mailbox().request_bytes = static_cast<uint32_t>(input.size() - sizeof request);
  const broker::DecodedGpuCopy copy =
      broker::DecodeGpuCopy(call.mailbox(), request, config.grant.gpus.driver());
  Check(!policy::Judge(config.layers(), broker::GpuCopyNeeds(config.layers(), copy)).runs() ||
        (copy.ioctl.row != nullptr && copy.bytes.size() >= copy.ioctl.escape->size));
  std::array<int, 2> ends{};
  socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data());
  call.session->slot(0).fd_socket = UniqueFd(ends[0]);
  const UniqueFd theirs(ends[1]);
  SendWithFd(theirs.get(), "", 1, theirs.get());
  const Result result =
      broker::ExportDmabuf(call, config.layers(), config.grant.gpus, TheSandbox().recorder);
  Check(result < 0 || verbs::Load<uint32_t>(call.mailbox().response,
                                            nvidia::FindEscape(request)->status_offset) != 0);
}

// The input is both the request and, as far as it parses, the kernel's answer.
void Netlink(std::string_view input) {
  const sysfs::NetlinkView view = {
      .shows_device = [](const std::string& name) { return name == "rxe0"; },
      .shows_cm = [] { return true; },
      .owns_thread = [](pid_t thread) { return thread % 2 == 0; },
      .refused = [](const std::string& /*command*/, int /*error*/) {},
      .ask =
          [&](unsigned command, bool dump, const host::Attributes& /*question*/) {
            Check(command != RDMA_NLDEV_CMD_SET && command != RDMA_NLDEV_CMD_DELLINK);
            std::vector<host::Message> messages = host::Message::Parse(input);
            messages.resize(std::min<size_t>(messages.size(), 3));
            return host::Answer{messages, 0, dump};
          }};
  for (const host::Message& request : host::Message::Parse(input.substr(0, 512))) {
    for (const std::string& reply : view.Serve(request, 1)) {
      Check(host::Message::Parse(reply).size() == 1);
    }
  }
}

void Paths(std::string_view input) {
  static const sysfs::BuiltView rules({.devices = {{"rxe0"}},
                                       .gids = {{{}}},
                                       .hidden_paths = {"/sys/kernel/mm"},
                                       .node_names = {"uverbs0"}});
  shim::view = &rules.get();
  const std::string path(input);
  errno = EDOM;
  const bool hidden = shim::IsHidden(AT_FDCWD, path.c_str());
  Check(errno == EDOM &&
        (hidden || !path.starts_with("/sys/kernel/mm/") || access("/sys/kernel/mm", F_OK) != 0));
  shim::IsHiddenEntry(AT_FDCWD, path.c_str(), 0);
  shim::EditGidFile(-1, path.c_str());
  std::ignore = rules.get().Hides(input);
}

void Policy(std::string_view input) {
  absl::StatusOr<policy::Policy> read = policy::ParsePolicy(input, "fuzz.toml");
  if (!read.ok()) return Check(absl::StartsWith(read.status().message(), "fuzz.toml:"));
  const policy::Layers layers(
      {{policy::Layer::Kind::kCeiling, "", *read}, {policy::Layer::Kind::kJob, "", *read}});
  policy::Notes(layers);
  for (const policy::KeyRow& row : policy::kKeys) {
    const policy::Need need = {.key = row.key, .value = 1};
    if (row.IsRule() && !layers.Allows(need)) policy::Explain(layers, need);
  }
}

void Hosts(std::string_view input) {
  policy::HostLine line;
  line.Parse({input.data(), input.size()}).IgnoreError();
  const std::string list(input.substr(0, input.find(' ')));
  size_t count = 0;
  if (policy::CountHostList(list, count).ok()) Check(policy::ExpandHostList(list)->size() == count);
}

// Audit logs. A policy that is learnt from one must replay it, but for what no policy allows.
void Logs(std::string_view input) {
  const UniqueFd file(memfd_create("log", MFD_CLOEXEC));
  Check(WriteAll(file.get(), input));
  const audit::LogQuery query = {{"/proc/self/fd/" + std::to_string(file.get())}, {}, "/absent"};
  const auto replay = [&](const audit::Derived& derived) {
    if (!derived.text.ok() || !derived.is_whole) return;
    const policy::Layers layers(policy::ParsePolicy(*derived.text, "").value());
    const audit::Replayed replayed = audit::ReplayLogs(layers, query).value();
    for (const Json& refusal : replayed.report["would_refuse"]) {
      const policy::KeyRow& row = *std::ranges::find(
          policy::kKeys, refusal["rule"].get<std::string>(), &policy::KeyRow::name);
      // The file's reader trims a device's name, and a broker logs none that has spaces.
      Check(row.learn == policy::Learn::kNothing || row.key == policy::Key::kDevices);
    }
  };
  audit::DerivePolicies(query, {.with_refused = true}, replay).IgnoreError();
  audit::VisitFlows({.logs = query.logs, .hosts = query.hosts}, [](const audit::Flow& flow) {
    Check(flow.first <= flow.last && flow.open + flow.cut <= flow.connections);
  }).IgnoreError();
}

// What the command and a broker take from each other. All that decodes must encode the same again,
// and be safe to show.
void Control(std::string_view input) {
  const std::optional<control::Message> message = control::Decode(input);
  if (!message) return;
  const std::string encoded = control::Encode(*message);
  Check(control::Encode(control::Decode(encoded).value()) == encoded);
  if (const auto* change = std::get_if<control::ChangeRequest>(&*message)) {
    Check(change->action < control::ChangeRequest::Action::kCount);
    const policy::Value peers = policy::ParseCutPeers(change->peers).value_or(policy::Value());
    const policy::PolicyFiles cut =
        policy::WithCut(TheSandbox().config.files, peers, change->reason);
    Check(!policy::IsCut(policy::WithoutCut(cut, peers).layers));
  }
  if (!std::holds_alternative<control::Status>(*message)) return;
  const control::Reply reply = {{}, 1, *message};
  const auto is_plain = [](char letter) { return letter == '\n' || absl::ascii_isprint(letter); };
  Check(std::ranges::all_of(
      cli::StatusText(reply) + cli::StatusMetrics({reply}) + Dump(cli::StatusJson(reply)),
      [&](char letter) { return is_plain(letter) || letter == 0x7f; }));
}

// Any user can pose as a broker. Half of the input is a first snapshot, and half a second.
void Snapshots(std::string_view input) {
  std::vector<control::Snapshot> both;
  for (const auto half : {input.substr(0, input.size() / 2), input.substr(input.size() / 2)}) {
    const std::optional<control::Message> message = control::Decode(half);
    if (!message || !std::holds_alternative<control::Snapshot>(*message)) return;
    both.push_back(std::get<control::Snapshot>(*message));
  }
  for (const diagnose::Finding& one :
       diagnose::Diagnose({{"a", "1", both[1], both[0]}, {"b", "2", both[0]}}).findings)
    Check(one.node == "a" || one.node == "b");
  Check(diagnose::Abridged(both[0], 1).IsWellFormed());
  diagnose::RecordedWitnesses recorded;
  for (auto& [process, record] : diagnose::EndingRecordsOf(both[0])) {
    record["event"] = diagnose::kEndingEvent;
    Check(recorded.Add(record));
  }
}

// The lines of a log, as `why --from` reads them.
void Endings(std::string_view input) {
  diagnose::RecordedWitnesses recorded;
  for (const absl::string_view line :
       absl::StrSplit(absl::string_view(input.data(), input.size()), '\n'))
    recorded.Add(ParseShallow({line.data(), line.size()}));
  diagnose::Diagnose(std::move(recorded).Take());
}

// A nested launch's request, as a tenant sends it.
void Launch(std::string_view input) {
  static broker::Sandbox& pod = *new broker::Sandbox(
      "fuzz",
      broker::Configure(TheSandbox().config.files,
                        {broker::kPod, {.nodes = std::vector<host::HostNode>()}})
          .value(),
      std::nullopt, Json::object(), {}, {});
  // The thread waits once, and so is given no label.
  bool waiting = true;
  pod.resources()
      .launches
      .Enter(gettid(), pod.base(), std::string(input),
             [&] { return std::exchange(waiting, false); })
      .IgnoreError();
  pod.resources().launches.ForgetOrphans();
  Check(pod.resources().launches.In(*pod.base()).empty());
}

// What a user sends to an agent, and what agents send to each other for a command.
void Relay(std::string_view input) {
  const relay::Message message = relay::Decode(input);
  const std::string encoded = relay::Encode(message);
  Check(relay::Encode(relay::Decode(encoded)) == encoded);
  const auto* command = std::get_if<relay::Command>(&message);
  if (command == nullptr || !command->scope.selector) return;
  const auto jobs = relay::ExpandJobs(relay::SelectorParts::Of(*command->scope.selector).name);
  for (const std::string& job : jobs.value_or(std::vector<std::string>()))
    Check(job.find_first_not_of("0123456789_+-") == std::string::npos);
}

void Oci(std::string_view input) try {
  const oci::Host host = {{{"/dev/infiniband/uverbs0", makedev(231, 192), 0666, 0, 0}},
                          {confine::AllOfMajor(231)}};
  absl::StatusOr<oci::OciSpec> spec = oci::OciSpec::Parse(std::string(input), "/absent");
  if (!spec.ok() || !spec->HasDevices(host) || !spec->Devices(host).ok()) return;
  Check(spec->PolicyName().value_or("").find('/') == std::string::npos);
  if (!spec->CheckConfinable().ok()) return;
  std::ignore = spec->Capabilities();
  std::ignore = spec->AsksForGpus();
  spec->RemoveDevices(host);
  Check(!spec->HasDevices(host));
  spec->AddMount("/a", "/b");
  spec->GuardMounts({"/sys/x"}).IgnoreError();
  spec->AddHook({"/hook"});
  spec->Preload();
} catch (const nlohmann::json::exception&) {
  return;  // the wrapper reports these
}

}  // namespace
}  // namespace rdmashim

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace rdmashim;
  static const Target target = std::map<std::string, Target>{
      {"verbs", Verbs},     {"firmware", Firmware}, {"cm", Cm},
      {"mailbox", Mailbox}, {"nvidia", Nvidia},     {"netlink", Netlink},
      {"paths", Paths},     {"policy", Policy},     {"oci", Oci},
      {"hosts", Hosts},     {"control", Control},   {"launch", Launch},
      {"logs", Logs},       {"relay", Relay},       {"snapshots", Snapshots},
      {"endings", Endings}}.at(getenv("RDMASHIM_FUZZ"));
  target({reinterpret_cast<const char*>(data), size});
  return 0;
}
