#include "broker/dispatch/nested.h"

#include <fcntl.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/printable.h"
#include "broker/session/caller_namespaces.h"
#include "broker/state/configure.h"
#include "grant/other_nodes.h"
#include "policy/types.h"

namespace rdmashim::broker {
namespace {

// The filter, the device cgroup and the audit log were settled when the outer member began.
absl::Status CheckCanHold(const Config& outer, const Config& inner, pid_t thread) {
  using policy::Key;
  const auto settled = [](Key key) {
    return absl::FailedPreconditionError(
        absl::StrCat(policy::NameOf(key),
                     " cannot change inside a job or a pod; leave it as it is there, or "
                     "have it set in the policy that the job starts with"));
  };
  for (const Key key : {Key::kGpuCapabilities, Key::kStorage, Key::kGdrcopy}) {
    if (inner.grant.gpus.reachable() &&
        inner.layers().combined()[key].number != outer.layers().combined()[key].number) {
      return settled(key);
    }
  }
  for (const grant::OtherNode& other : grant::OtherNodes()) {
    const policy::Need need = {.key = other.key};
    if (!inner.layers().Refuses(need) || outer.layers().Refuses(need) || other.IsOnlyForDisplay() ||
        !HasNodeInRoot(thread, other.node.path, other.node.path))
      continue;
    const std::string key = policy::NameOf(other.key);
    return absl::FailedPreconditionError(absl::StrCat(
        "this launch's rules need ", other.node.path, " shut, and ", key,
        " cannot change inside a job or a pod; have it set to false in the policy that the job "
        "starts with, or set it to true in this launch's"));
  }
  const policy::Policy& before = outer.layers().settings();
  const policy::Policy& after = inner.layers().settings();
  if (before.audit_file() != after.audit_file()) return settled(Key::kAuditFile);
  if (before.audit_flows() != after.audit_flows()) return settled(Key::kAuditFlows);
  return before.audit_all() == after.audit_all() ? absl::OkStatus() : settled(Key::kAuditRecord);
}

// See Op::kNarrow for the request.
absl::StatusOr<Config> ConfigureNested(const Config& outer, const std::string& request,
                                       pid_t thread) {
  const size_t end = request.find(std::string(2, '\0'));
  const std::vector<std::string> words = absl::StrSplit(request.substr(0, end), absl::ByChar('\0'));
  if (end == std::string::npos || words.size() % 2 != 0) {
    return absl::InvalidArgumentError("the request is malformed; reinstall rdmashim");
  }
  Options options = {.narrowing = {.nodes = outer.grant.nodes}, .shared = true};
  absl::StatusOr<policy::PolicyFiles> files = outer.files;
  files->layers = outer.layers();
  for (size_t i = 0; i < words.size() && files.ok(); i += 2) {
    if (words[i] == "--device") options.narrowing.devices.push_back(words[i + 1]);
    if (words[i] == "--gpu") options.narrowing.gpus.push_back(words[i + 1]);
    if (words[i] != "--policy") continue;
    files =
        policy::WithOwnPolicy(*std::move(files), Printable(words[i + 1]), request.substr(end + 2));
  }
  if (!files.ok()) return files.status();
  if (files->layers.all().size() >= policy::Layers::kMost) {
    return absl::InvalidArgumentError("too many launches are nested; merge some");
  }
  absl::StatusOr<Config> config = Configure(*std::move(files), options);
  if (absl::Status status = config.ok() ? CheckCanHold(outer, *config, thread) : config.status();
      !status.ok())
    return status;
  return config;
}

// Needs the mutex.
Member* FindNested(Member& root, uint64_t key) {
  if (key == 0) return &root;
  const auto found =
      std::ranges::find(root.nested, key, [](const auto& one) { return one.member->id; });
  return found == root.nested.end() ? nullptr : found->member.get();
}

// Returns its key.
absl::StatusOr<uint64_t> FindOrAddNested(Member& root, uint64_t outer_key, std::string request,
                                         pid_t thread) {
  constexpr size_t kMostNested = 64;
  const std::scoped_lock lock(root.common.changing, root.nested_mutex);
  for (const Member::Nested& known : root.nested) {
    if (known.outer == outer_key && known.request == request) return known.member->id;
  }
  Member* const outer = FindNested(root, outer_key);
  if (outer == nullptr || root.nested.size() >= kMostNested) {
    return absl::ResourceExhaustedError(absl::StrCat("a step or a container may have ", kMostNested,
                                                     " different launches; start another"));
  }
  const std::shared_ptr<Generation> around = outer->Current();
  absl::StatusOr<Config> config = ConfigureNested(around->config, request, thread);
  if (!config.ok()) return config.status();
  const std::vector<policy::Layer>& layers = config->files.layers.all();
  std::vector own_layers(layers.begin() + std::ssize(around->config.layers().all()), layers.end());
  root.nested.push_back({outer_key, std::move(request), std::move(own_layers),
                         std::make_unique<Member>(root.common, *std::move(config), root.auditor)});
  root.has_nested = true;
  return root.nested.back().member->id;
}

}  // namespace

void Narrow(const Call& call, Member& root) {
  if (!root.start->shared) return call.Reply(-EXDEV);
  // Only memory has seals. Reading any other file could block.
  const UniqueFd file = call.CopyFd(call.fd);
  constexpr size_t kMostBytes = (1 << 20) + (1 << 16);
  std::string request(kMostBytes, '\0');
  const ssize_t size =
      fcntl(file.get(), F_GET_SEALS) < 0 ? -1 : pread(file.get(), request.data(), kMostBytes, 0);
  if (size < 0 || size == kMostBytes) return call.Reply(-EBADF);

  const pid_t thread = call.notification.thread;
  OwnLimits& limits = root.common.own_limits;
  const absl::StatusOr<uint64_t> key = FindOrAddNested(
      root, limits.Of(thread).policy, request.substr(0, static_cast<size_t>(size)), thread);
  if (!call.listener->IsPending(call.notification.id)) return;
  if (key.ok() && limits.SetPolicy(thread, *key)) return call.Reply(0);

  const std::string why = key.ok()
                              ? "the process cannot be told from the others; raise `ulimit -Hx`"
                              : std::string(key.status().message());
  std::ignore = pwrite(file.get(), why.c_str(), why.size() + 1, 0);
  call.Reply(-EINVAL);
}

Member* MemberOf(pid_t thread, Member& root) {
  if (!root.has_nested) return &root;
  const uint64_t key = root.common.own_limits.Of(thread).policy;
  const std::lock_guard lock(root.nested_mutex);
  return FindNested(root, key);
}

}  // namespace rdmashim::broker
