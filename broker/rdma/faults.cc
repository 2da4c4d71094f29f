#include "broker/rdma/faults.h"

#include <linux/capability.h>
#include <netinet/in.h>

#include <bit>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/capabilities.h"
#include "base/credentials.h"
#include "broker/rdma/path_needs.h"
#include "broker/rdma/shown_gids.h"
#include "host/route.h"
#include "policy/values.h"
#include "verbs/describe.h"

namespace rdmashim::broker {
namespace {

using control::Cause;
using control::Fault;
using policy::FormatAddress;
using verbs::IsLinkLocal;
using RouteKind = host::Route::Kind;

const char* KindOfGid(const verbs::Gid& gid) {
  const auto address = std::bit_cast<in6_addr>(gid);
  if (IN6_IS_ADDR_V4MAPPED(&address)) return "an IPv4 address";
  return IsLinkLocal(gid) ? "a link-local address" : "an IPv6 address";
}

// "choose index 1 (192.0.2.1, RoCE v2)", of the kind of `like` if there is any such.
std::string ChooseAnIndex(const NeedsContext& context, const host::RdmaDevice& device,
                          const host::Port& port, const verbs::Gid& like) {
  constexpr size_t kMostListed = 4;
  if (const std::optional<GidTable> table = GidTableIn(context, device, port.number()))
    return RemedyForIndex(*table);
  auto usable = UsableGids(context, port);
  const auto is_alike = [&](const auto& one) {
    return std::string_view(KindOfGid(one.second)) == KindOfGid(like);
  };
  if (like != verbs::Gid{} && std::ranges::any_of(usable, is_alike))
    std::erase_if(usable, std::not_fn(is_alike));
  if (usable.empty()) return "give the port an address, as it has none that the job may use";
  usable.resize(std::min(usable.size(), kMostListed));
  const auto add = [&](std::string* out, const auto& one) {
    const char* version = port.IsRoceV1(one.first) ? ", RoCE v1" : ", RoCE v2";
    absl::StrAppend(out, one.first, " (", FormatAddress(one.second),
                    port.IsInfiniBand() ? "" : version, ")");
  };
  return "choose GID index " + absl::StrJoin(usable, " or ", add);
}

Fault EmptyGid(const NeedsContext& context, const host::RdmaDevice& device, const host::Port& port,
               unsigned index, const verbs::Gid& peer) {
  return {Cause::kNoSuchGid,
          absl::StrCat("GID index ", index, " of port ", port.number(), " of ", device.name,
                       " is empty"),
          ChooseAnIndex(context, device, port, peer)};
}

Fault NoNeighbour(const verbs::Gid& peer, const host::Route& route, const std::string& netdev) {
  if (route.gateway) {
    return {Cause::kNoRoute,
            absl::StrCat("the route to ", FormatAddress(peer), " has the gateway ",
                         FormatAddress(*route.gateway), ", which does not answer on ", netdev),
            "check that gateway, or mend the route"};
  }
  return {Cause::kNoRoute,
          absl::StrCat("no neighbour answers for ", FormatAddress(peer), " on ", netdev),
          absl::StrCat("check that ", FormatAddress(peer),
                       " is up, and on the same rail or VLAN as ", netdev),
          true};
}

bool IsSilence(int error) { return error == ETIMEDOUT || error == EHOSTUNREACH; }

std::optional<Fault> FaultOfRoute(const verbs::Gid& source, const std::string& netdev,
                                  const verbs::Gid& peer, int error) {
  const host::Route any = IsLinkLocal(peer) ? host::Route() : host::FindRoute(peer, source);
  if (any.kind == RouteKind::kLocal) return std::nullopt;
  const host::Route own =
      any.kind == RouteKind::kUnknown ? any : host::FindRoute(peer, source, netdev);
  if (own.kind != RouteKind::kNone)
    return IsSilence(error) ? std::optional(NoNeighbour(peer, own, netdev)) : std::nullopt;
  const std::string way =
      absl::StrCat(FormatAddress(source), " on ", netdev, " to ", FormatAddress(peer));
  if (any.kind == RouteKind::kNone || any.netdev.empty()) {
    return Fault{Cause::kNoRoute, "there is no route from " + way,
                 absl::StrCat("add a route to ", FormatAddress(peer), " through ", netdev)};
  }
  return Fault{
      Cause::kUnreachableGid,
      absl::StrCat("there is no route from ", way, ", which is reached through ", any.netdev),
      absl::StrCat("use the NIC of ", any.netdev, " for this peer, or route between the rails")};
}

// The soft limit, unless there is none.
std::optional<uint64_t> MemlockOf(pid_t thread) {
  const std::string limits = ReadWholeFile(absl::StrCat("/proc/", thread, "/limits")).value_or("");
  const std::pair<absl::string_view, absl::string_view> around =
      absl::StrSplit(limits, "Max locked memory");
  const std::pair<absl::string_view, absl::string_view> words =
      absl::StrSplit(around.second, ' ', absl::SkipEmpty());
  uint64_t bytes = 0;
  return absl::SimpleAtoi(words.first, &bytes) ? std::optional(bytes) : std::nullopt;
}

}  // namespace

std::vector<std::pair<unsigned, verbs::Gid>> UsableGids(const NeedsContext& context,
                                                        const host::Port& port) {
  auto gids = port.IndexedGids();
  std::erase_if(gids, [&](const auto& one) { return IsAnothersAddress(context, one.second); });
  return gids;
}

std::optional<Fault> FaultOfPath(const NeedsContext& context, const host::RdmaDevice& device,
                                 const verbs::Path& path, int error) {
  const host::Port port(device, path.port);
  const std::string name = absl::StrCat("port ", path.port, " of ", device.name);
  const std::string state = port.State();
  if (!state.empty() && state != "ACTIVE") {
    return Fault{
        Cause::kLinkDown, absl::StrCat(name, " is in state ", state),
        absl::StrCat("check the cable and the switch's port of ", device.name,
                     port.IsInfiniBand() ? ", and the subnet manager" : ", and its netdev")};
  }
  if (device.iwarp || state.empty() || (port.IsInfiniBand() && !path.is_global))
    return std::nullopt;
  if (!path.is_global) {
    return Fault{Cause::kNoSuchGid, "the path has no GID, which RoCE needs",
                 "give both ends a GID index that is not empty; here, " +
                     ChooseAnIndex(context, device, port, {}),
                 true};
  }
  const std::optional<verbs::Gid> source = port.GidAt(path.sgid_index);
  if (!source) return EmptyGid(context, device, port, path.sgid_index, path.dgid);
  if (port.IsInfiniBand()) return std::nullopt;
  if (path.dgid == verbs::Gid{}) {
    return Fault{Cause::kNoSuchGid, "the peer's GID is all zeros",
                 "give the other end a GID index that is not empty", true};
  }
  if (error != 0 && std::string_view(KindOfGid(*source)) != KindOfGid(path.dgid)) {
    return Fault{Cause::kUnreachableGid,
                 absl::StrCat("GID index ", path.sgid_index, " has ", KindOfGid(*source), ", ",
                              FormatAddress(*source), ", and the peer ", KindOfGid(path.dgid), ", ",
                              FormatAddress(path.dgid)),
                 IsLinkLocal(*source)
                     ? ChooseAnIndex(context, device, port, path.dgid)
                     : "at both ends, choose GID indexes whose addresses are of one network",
                 !IsLinkLocal(*source)};
  }
  return FaultOfRoute(*source, port.NetdevAt(path.sgid_index), path.dgid, error);
}

std::optional<Fault> FaultOfCommand(const NeedsContext& context, const host::RdmaDevice& device,
                                    const verbs::Request& request, int error) {
  Qp asked;
  if (IsModifyQp(request)) {
    asked.Modify(request, false);
  } else if (request.command->creates == verbs::Resource::kAh) {
    request.ForEach(verbs::Role::kPath, [&](const verbs::Param& param, verbs::Bytes value) {
      asked.settings.path = verbs::ParsePath(param, value);
    });
  }
  const std::optional<verbs::Path>& path = asked.settings.path;
  if (!path || (asked.peer_qp.value_or(0) == 0 && path->dgid == verbs::Gid{} && path->dlid == 0))
    return std::nullopt;
  std::optional<Fault> fault = FaultOfPath(context, device, *path, error);
  if (fault && fault->may_be_peers && fault->cause != Cause::kNoRoute &&
      (!path->is_global || path->dgid == verbs::Gid{} || IsLinkLocal(path->dgid)))
    fault->peer_qp = asked.peer_qp;
  return fault;
}

std::optional<Fault> FaultOfGidQuery(const NeedsContext& context, const host::RdmaDevice& device,
                                     unsigned port_number, unsigned index) {
  const host::Port port(device, port_number);
  const std::optional<GidTable> table = GidTableIn(context, device, port_number);
  if (!table && (port.MayBeInfiniBand() || port.GidAt(index))) return std::nullopt;
  Fault fault = table ? FaultOfIndex(*table, device, port_number, index)
                      : EmptyGid(context, device, port, index, {});
  fault.evidence += ". The process asked for that one alone, and has then failed";
  return fault;
}

std::optional<Fault> FaultOfAddress(const verbs::Gid& peer, int error) {
  const host::Route route = host::FindRoute(peer, std::nullopt);
  if (route.kind == RouteKind::kNone) {
    return Fault{Cause::kNoRoute, "there is no route to " + FormatAddress(peer),
                 absl::StrCat("add a route to ", FormatAddress(peer), ", or check the address")};
  }
  if (route.kind != RouteKind::kOut || route.netdev.empty()) return std::nullopt;
  if (IsSilence(error)) return NoNeighbour(peer, route, route.netdev);
  if (error != ENODEV) return std::nullopt;
  return Fault{Cause::kUnreachableGid,
               absl::StrCat(FormatAddress(peer), " is reached through ", route.netdev,
                            ", which has no RDMA device"),
               "give the peer's address on the RDMA network"};
}

std::optional<Fault> FaultOfMemory(pid_t thread, const verbs::Vendor& vendor,
                                   const verbs::Request& request) {
  using enum verbs::Resource;
  const verbs::Resource made = request.command->creates;
  const bool pins = request.Read(verbs::Role::kStart) ||
                    (vendor.PinsQueues() && (made == kQp || made == kCq || made == kSrq));
  const std::optional<uint64_t> limit = pins ? MemlockOf(thread) : std::nullopt;
  if (!limit || (Credentials::Read(thread).value_or(Credentials()).capabilities &
                 CapabilityBit(CAP_IPC_LOCK)) != 0)
    return std::nullopt;
  Text command;
  verbs::Describe(command, request);
  return Fault{
      Cause::kMemlock,
      absl::StrCat("the kernel, not the policy, had no memory for ", std::string(command.view()),
                   ": the process's memlock limit is ", *limit / 1024, " KiB"),
      "raise `ulimit -l`"};
}

}  // namespace rdmashim::broker
