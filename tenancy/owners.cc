#include "tenancy/owners.h"

#include "absl/strings/str_cat.h"
#include "base/cgroups.h"
#include "base/credentials.h"
#include "base/fd_passing.h"
#include "base/path.h"
#include "control/client.h"
#include "tenancy/restrack.h"

namespace rdmashim::tenancy {
namespace {

// A sandbox's rdma_cm ids are made by its broker, which need not be in its cgroup.
std::optional<Creator> FindCreator(pid_t thread, bool may_be_broker) {
  const std::string cgroup = CgroupOf(thread, "pids");
  const absl::StatusOr<Credentials> who = Credentials::Read(thread);
  auto imposed = control::ListSandboxes(control::Listing::kImposed);
  if (thread == 0 || !who.ok() || !imposed.ok()) return std::nullopt;
  for (control::Entry& entry : *imposed) {
    const auto is_broker = [&] {
      const absl::StatusOr<UniqueFd> link = control::Reach(entry);
      return link.ok() && PeerOf(link->get()).pid == who->process;
    };
    if ((!entry.cgroup.empty() && IsWithin(cgroup, entry.cgroup)) || (may_be_broker && is_broker()))
      return Creator{control::IdentityOf(entry, entry.sandbox), entry.sandbox};
  }
  return Creator{IdentityOfUser(who->fsuid)};
}

}  // namespace

policy::Identity IdentityOfUser(uid_t user) { return {absl::StrCat("uid:", user)}; }

std::optional<Creator> CreatorOf(pid_t thread) { return FindCreator(thread, false); }

std::optional<Creator> CreatorOfTcpPort(const control::Address& address, uint32_t port) {
  Restrack restrack;
  for (const host::RdmaDevice& device : host::ListRdmaDevices()) {
    const std::optional<uint32_t> index = device.iwarp ? restrack.IndexOf(device) : std::nullopt;
    for (const TrackedCmId& id : index ? restrack.CmIds(*index) : std::vector<TrackedCmId>()) {
      if (id.source.port == port && (id.source.IsAny() || id.source.gid == address.gid))
        return FindCreator(id.creator, true);
    }
  }
  return std::nullopt;
}

std::optional<std::string> AskWhoHas(std::vector<control::Entry> sandboxes, control::HasQp qp) {
  for (const control::Reply& reply : control::Ask(std::move(sandboxes), qp)) {
    if (reply.answer.ok() && std::get<control::Done>(*reply.answer).yes) return reply.entry.sandbox;
  }
  return std::nullopt;
}

}  // namespace rdmashim::tenancy
