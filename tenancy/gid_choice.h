// Which of a port's GIDs rdma.set.gid gives to a sandbox.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "host/port.h"
#include "policy/policy.h"

namespace rdmashim::tenancy {

struct ChosenGid {
  unsigned index = 0;  // in the host's table
  verbs::Gid gid{};
  std::string netdev{};
};

struct GidChooser {
  const policy::Value& setting;
  // Whether the sandbox's rules let it send from there.
  absl::FunctionRef<bool(const verbs::Gid&)> may_use;
  // A container that has no address of its own on a port has its node's.
  bool is_container = false;

  // NotFound if none fits, and FailedPrecondition if several do. The message lists them, and has no
  // remedy. An `earlier` choice stands for as long as it fits.
  [[nodiscard]] absl::StatusOr<ChosenGid> On(const host::RdmaDevice& device, unsigned port,
                                             const verbs::Gid& earlier = {}) const;
};

struct PortChoice {
  host::RdmaDevice device;
  unsigned port;
  absl::StatusOr<ChosenGid> chosen;
};
// On each RoCE port, for a sandbox that began now in this network namespace. `policy` has the key.
std::vector<PortChoice> ChooseGids(const policy::Policy& policy,
                                   const std::vector<host::RdmaDevice>& devices, bool is_container);

// For the error of GidChooser::On.
std::string RemedyForChoice(const absl::Status& status);

// Only such a port has a choice of GIDs.
bool IsRoce(const host::RdmaDevice& device, unsigned port);

}  // namespace rdmashim::tenancy
