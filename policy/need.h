// One thing that a command asks of the policy, in the policy file's own terms.
//
// Every rule has the form "what is needed must be among what is listed". So one vocabulary serves
// for enforcing, for the audit log, for checking a log against another policy, and for learning.
#pragma once

#include <array>
#include <cerrno>
#include <cstdint>
#include <optional>
#include <string_view>

#include "verbs/address.h"
#include "verbs/schema.h"

namespace rdmashim::policy {

enum class Rule : uint8_t {
  kDevices,
  kQpTypes,       // value: a bit of kQpTypeWords
  kRemoteAccess,  // value: a bit of kRemoteRights
  kPeers,         // an address, or else value: a LID
  kSources,       // an address
  kPkeys,
  kTrafficClasses,
  kServiceLevels,
  kRdmaCm,
  kDevx,
  kFlowSteering,
  kLimits,  // value: how much of the resource the sandbox would then have

  kGpuDevices,       // value: the index; device: the UUID
  kGpuCapabilities,  // value: bits of kCapabilityWords, any one of which is enough
  kDmabuf,
  kPeermem,
  kStorage,
  kGdrcopy,
  kImexChannels,
  // No policy changes these, and audit mode enforces them too.
  kWindow,
  kForeignQp,
  kProtocol,

  kCount,
};

struct RuleInfo {
  verbs::Name<24> key;
  // A feature that is off answers as a device without it does. Never ENOTTY or EPROTONOSUPPORT,
  // which would send libibverbs to the legacy form.
  int error;
};

inline constexpr std::array<RuleInfo, static_cast<size_t>(Rule::kCount)> kRuleInfo = {{
    {"rdma.devices", ENODEV},
    {"rdma.qp_types", EOPNOTSUPP},
    {"rdma.remote_access", EACCES},
    {"rdma.peers", EACCES},
    {"rdma.sources", EACCES},
    {"rdma.pkeys", EACCES},
    {"rdma.traffic_classes", EACCES},
    {"rdma.service_levels", EACCES},
    {"rdma.rdma_cm", EOPNOTSUPP},
    {"rdma.devx", EOPNOTSUPP},
    {"rdma.flow_steering", EOPNOTSUPP},
    {"rdma.limits", ENOMEM},
    {"gpu.devices", ENOENT},
    {"gpu.capabilities", EOPNOTSUPP},
    {"gpu.dmabuf", EOPNOTSUPP},
    {"gpu.peermem", ENOENT},
    {"gpu.storage", ENOENT},
    {"gpu.gdrcopy", ENOENT},
    {"gpu.imex_channels", ENOENT},
    {"sealed_window", EACCES},
    {"foreign_qp", EACCES},
    {"protocol", EACCES},
}};

constexpr const RuleInfo& InfoOf(Rule rule) { return kRuleInfo[static_cast<size_t>(rule)]; }
constexpr bool IsFixed(Rule rule) { return rule >= Rule::kWindow; }

// Borrows its strings.
struct Need {
  Rule rule = Rule::kCount;
  uint64_t value = 0;
  std::optional<verbs::Gid> address{};
  verbs::Resource resource = verbs::Resource::kNone;
  std::string_view device{};
  std::string_view pci_address{};

  bool self = false;   // the peer is one of the granted ports
  bool probe = false;  // a library is only looking: refused in silence, and not learnt
  int error = 0;       // if not the rule's own

  [[nodiscard]] constexpr int Error() const { return error != 0 ? error : InfoOf(rule).error; }
};

}  // namespace rdmashim::policy
