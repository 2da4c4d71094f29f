// The keys of the policy file, a row each. The reader, the layers, the verdict, the messages,
// `check` and `learn` all work from this table. Some defaults also depend on other things: on the
// file's rules (implied.cc), and for gpu.dmabuf on whether a NIC is granted (grant/grant.cc).
// docs/policy.md is the reference for users.
#pragma once

#include <algorithm>
#include <array>
#include <cerrno>

#include "policy/key_row.h"

namespace rdmashim::policy {

enum class Key : uint8_t {
  kVersion,
  kMode,
  kAccept,
  kDevices,
  kQpTypes,
  kRemoteAccess,
  kPeers,
  kSources,
  kPkeys,
  kTrafficClasses,
  kServiceLevels,
  kImexChannels,
  kRdmaCm,
  kDevx,
  kFlowSteering,
  kDmabuf,
  kPeermem,
  kStorage,
  kGdrcopy,
  kCxi,
  kHfi1,
  kKfd,
  kDri,
  kGpuStrict,
  kAuditFile,
  kAuditRecord,
  kAuditFlows,
  kContexts,
  kPds,
  kMrs,
  kCqs,
  kQps,
  kSrqs,
  kAhs,
  kPinnedMemory,
  kSetGid,
  kSetTrafficClass,
  kSetServiceLevel,
  kGpuDevices,
  kGpuCapabilities,
  kExtraControls,
  kExtraClasses,
  kWindow,
  kForeignQp,
  kForeignSource,
  kHeldQp,
  kReadOnlyPages,
  kProtocol,
  kCount,
};
inline constexpr size_t kKeyCount = static_cast<size_t>(Key::kCount);

// In the order of the enum, which is the order in which `rdmashim check` prints them.
inline constexpr std::array<KeyRow, kKeyCount> kKeys = [] {
  using enum Type;
  using enum Combine;
  using enum Learn;
  using enum Settled;
  using verbs::Resource;
  const auto up_to = [](Type type, uint64_t most) { return Syntax{.type = type, .most = most}; };
  const auto limit = [](Type type, Resource counted) {
    return Syntax{.type = type, .resource = counted};
  };
  const Syntax on_off = {kSwitch, kBooleans};
  constexpr std::string_view kUseNotSeen =
      "The use of this driver is not seen. Remove this line to shut it, so that the rules hold.";
  // clang-format off
  return std::to_array<KeyRow>({
      // key, name, type, default,
      //     under a layer, in `learn`, settled at the start, errno, comment
      {Key::kVersion, "version", {kVersion}, 1,
           kLowest, kNothing, kLive, 0},
      {Key::kMode, "mode", {kChoice, kModes}, kEnforce,
           kLowest, kNothing, kLive, 0},
      {Key::kAccept, "accept", {kAccept, kGuarantees}, 0,
           kIntersect, kNothing, kLive, 0},

      {Key::kDevices, "rdma.devices", {kDeviceNames}, kUnbounded,
           kInherit, kUsedOrProbed, kLive, ENODEV,
           "The devices that the run worked with. Others do not exist."},
      {Key::kQpTypes, "rdma.qp_types", {kWords, kQpTypeWords}, kRc | kUc | kUd | kXrc | kDriverType,
           kIntersect, kUsedOrProbed, kLive, EOPNOTSUPP,
           "With ud, driver or raw_packet, the path rules below can be got round."},
      {Key::kRemoteAccess, "rdma.remote_access", {kWords, kRemoteRights}, verbs::kAccessAllRemote,
           kIntersect, kUsed, kLive, EACCES,
           "The rights that its regions and QPs gave to peers."},
      {Key::kPeers, "rdma.peers", Syntax{kPeers}.PathRule(), kUnbounded,
           kInherit, kUsed, kLive, EACCES,
           "Whom it talked to. Widen these to prefixes to run on other hosts."},
      {Key::kSources, "rdma.sources", Syntax{kAddresses}.PathRule(), kUnbounded,
           kIntersect, kUsed, kLive, EACCES,
           "The local addresses that it used. Remove this line to run on other hosts."},
      {Key::kPkeys, "rdma.pkeys", up_to(kPkeys, UINT16_MAX), kUnbounded,
           kInherit, kUsed, kLive, EACCES,
           "Partitions, traffic classes and service levels of its paths."},
      {Key::kTrafficClasses, "rdma.traffic_classes", up_to(kNumbers, 255).PathRule(), kUnbounded,
           kInherit, kUsed, kLive, EACCES},
      {Key::kServiceLevels, "rdma.service_levels", up_to(kNumbers, 15).PathRule(), kUnbounded,
           kInherit, kUsed, kLive, EACCES},
      {Key::kImexChannels, "gpu.imex_channels", up_to(kNumbers, UINT16_MAX), kUnbounded,
           kInherit, kUsed, kLive, ENOENT},

      {Key::kRdmaCm, "rdma.rdma_cm", on_off, true,
           kIntersect, kUsed, kLive, EOPNOTSUPP,
           "Features, on only if it used them."},
      {Key::kDevx, "rdma.devx", {kLevel, kDevxLevels}, kDevxVetted,
           kIntersect, kPeak, kLive, EOPNOTSUPP},
      {Key::kFlowSteering, "rdma.flow_steering", on_off, false,
           kIntersect, kUsed, kLive, EOPNOTSUPP},
      {Key::kDmabuf, "gpu.dmabuf", on_off, true,
           kIntersect, kUsed, kLive, EOPNOTSUPP,
           "The use of peermem, storage and gdrcopy is not seen, so they stay on."},
      {Key::kPeermem, "gpu.peermem", on_off, true,
           kIntersect, kNothing, kGpuFilter, ENOENT},
      {Key::kStorage, "gpu.storage", on_off, true,
           kIntersect, kNothing, kGpuFilter, ENOENT},
      {Key::kGdrcopy, "gpu.gdrcopy", on_off, true,
           kIntersect, kNothing, kGpuFilter, ENOENT},
      {Key::kCxi, "rdma.cxi", on_off, true,
           kIntersect, kIfPresent, kOtherNode, ENOENT, kUseNotSeen},
      {Key::kHfi1, "rdma.hfi1", on_off, true,
           kIntersect, kIfPresent, kOtherNode, ENOENT, kUseNotSeen},
      {Key::kKfd, "gpu.kfd", on_off, true,
           kIntersect, kIfPresent, kOtherNode, ENOENT, kUseNotSeen},
      {Key::kDri, "gpu.dri", on_off, true,
           kIntersect, kIfPresent, kOtherNode, ENOENT, kUseNotSeen},

      {Key::kGpuStrict, "gpu.strict", {kFlag, kBooleans}, 0,
           kOnIfEither, kNothing, kLive, 0},

      {Key::kAuditFile, "audit.file", {kLogFile}, kUnbounded,
           kTopmost, kNothing, kLog, 0},
      {Key::kAuditRecord, "audit.record", {kChoice, kRecordChoices}, 0,
           kOnIfEither, kNothing, kLog, 0},
      {Key::kAuditFlows, "audit.flows", {kFlag, kBooleans}, 0,
           kOnIfEither, kNothing, kLog, 0},

      {Key::kContexts, "rdma.limits.contexts", limit(kMostObjects, Resource::kContext), kUnbounded,
           kIntersect, kPeak, kLive, ENOMEM},
      {Key::kPds, "rdma.limits.pds", limit(kMostObjects, Resource::kPd), kUnbounded,
           kIntersect, kPeak, kLive, ENOMEM},
      {Key::kMrs, "rdma.limits.mrs", limit(kMostObjects, Resource::kMr), kUnbounded,
           kIntersect, kPeak, kLive, ENOMEM},
      {Key::kCqs, "rdma.limits.cqs", limit(kMostObjects, Resource::kCq), kUnbounded,
           kIntersect, kPeak, kLive, ENOMEM},
      {Key::kQps, "rdma.limits.qps", limit(kMostObjects, Resource::kQp), kUnbounded,
           kIntersect, kPeak, kLive, ENOMEM},
      {Key::kSrqs, "rdma.limits.srqs", limit(kMostObjects, Resource::kSrq), kUnbounded,
           kIntersect, kPeak, kLive, ENOMEM},
      {Key::kAhs, "rdma.limits.ahs", limit(kMostObjects, Resource::kAh), kUnbounded,
           kIntersect, kPeak, kLive, ENOMEM},
      {Key::kPinnedMemory, "rdma.limits.pinned_memory", limit(kMostBytes, Resource::kPinnedBytes),
           kUnbounded, kIntersect, kPeak, kLive, ENOMEM},

      {Key::kSetGid, "rdma.set.gid", Syntax{kGidChoice}.PathRule(), kUnbounded,
           kOverrule, kNothing, kLive, 0},
      {Key::kSetTrafficClass, "rdma.set.traffic_class", up_to(kMap, 255).PathRule(), kUnbounded,
           kOverrule, kNothing, kLive, 0},
      {Key::kSetServiceLevel, "rdma.set.service_level", up_to(kMap, 15).PathRule(), kUnbounded,
           kOverrule, kNothing, kLive, 0},

      {Key::kGpuDevices, "gpu.devices", {kGpuIds}, kUnbounded,
           kInherit, kUsed, kLive, ENOENT,
           "The GPUs that it opened. CUDA opens all that it can see."},
      {Key::kGpuCapabilities, "gpu.capabilities", {kWords, kCapabilityWords}, nvidia::kAny,
           kIntersect, kUsed, kGpuFilter, EOPNOTSUPP},
      {Key::kExtraControls, "gpu.extra_controls", up_to(kHexNumbers, UINT32_MAX), 0,
           kInherit, kUsed, kLive, EOPNOTSUPP,
           "What rdmashim's tables lack. Nobody has vetted these, so look each one up."},
      {Key::kExtraClasses, "gpu.extra_classes", up_to(kHexNumbers, UINT32_MAX), 0,
           kInherit, kUsed, kLive, EOPNOTSUPP},

      {Key::kWindow, "sealed_window", {kFixed}, 0,
           kLowest, kNothing, kLive, EACCES,
           "the range overlaps rdmashim's sealed window; register only the program's memory"},
      {Key::kForeignQp, "foreign_qp", {kFixed}, 0,
           kLowest, kNothing, kLive, EACCES,
           "no live thread of this sandbox made QP $1; connect one of the program's own"},
      {Key::kForeignSource, "foreign_source", {kFixed}, 0,
           kLowest, kNothing, kLive, EACCES,
           "that source address is not the container's own; use a GID index that `ibv_devinfo -v` "
           "lists in it"},
      {Key::kHeldQp, "held_qp", {kFixed}, 0,
           kLowest, kNothing, kLive, EACCES,
           "the peer's QP $1 is in a connection of another job on this node, or of its kernel; "
           "connect to a QP that the peer has made for this program"},
      {Key::kReadOnlyPages, "read_only_pages", {kFixed}, 0,
           kLowest, kNothing, kLive, EACCES,
           "the sandbox has a read-only region, whose pages a driver may make writable unchecked; "
           "give rereg_mr the address too, or register the memory anew"},
      {Key::kProtocol, "protocol", {kFixed}, 0,
           kLowest, kNothing, kLive, EACCES,
           "the call breaks the protocol between the shim and the broker"},
  });
  // clang-format on
}();

// The file's TOML tables, in the order in which `learn` writes them.
struct Table {
  std::string_view name;
  std::string_view comment{};
};
inline constexpr auto kTables = std::to_array<Table>({
    {"rdma"},
    {"rdma.limits",
     "The most that the run held at once. Leave room if its timing or its input varies."},
    {"rdma.set"},
    {"gpu"},
    {"audit"},
});

constexpr const KeyRow& RowOf(Key key) { return kKeys[static_cast<size_t>(key)]; }

// The key that limits a resource.
constexpr Key LimitOf(verbs::Resource resource) {
  return std::ranges::find(kKeys, resource, [](const KeyRow& row) { return row.syntax.resource; })
      ->key;
}

static_assert(std::ranges::all_of(kKeys, [](const KeyRow& row) { return &RowOf(row.key) == &row; }),
              "the rows are in the order of the enum");
constexpr bool HasKnownTable(const KeyRow& row) {
  return row.table().empty() || std::ranges::count(kTables, row.table(), &Table::name) == 1;
}
static_assert(std::ranges::all_of(kKeys, HasKnownTable), "each key's table is in kTables");
constexpr bool HasFitError(const KeyRow& row) {
  return row.IsRule() == (row.error != 0) && row.error != ENOTTY && row.error != EPROTONOSUPPORT;
}
static_assert(std::ranges::all_of(kKeys, HasFitError),
              "each rule has an errno, and one that libibverbs does not retry");

}  // namespace rdmashim::policy
