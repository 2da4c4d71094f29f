// Nodes that give RDMA or GPU memory past the broker. A policy can only shut them or leave them
// open.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "host/nodes.h"
#include "policy/layers.h"

namespace rdmashim::grant {

// In the order of host::kOtherDrivers.
inline constexpr std::array<policy::Key, host::kOtherDrivers.size()> kOtherKeys = {
    policy::Key::kCxi, policy::Key::kHfi1, policy::Key::kKfd, policy::Key::kDri};

static_assert(std::ranges::all_of(policy::kKeys, [](const policy::KeyRow& row) {
  return (row.settled == policy::Settled::kOtherNode) ==
         (std::ranges::count(kOtherKeys, row.key) != 0);
}));

struct OtherNode {
  // Nearly every server has a card for its console. A GPU has a render node as well.
  [[nodiscard]] bool IsOnlyForDisplay() const { return node.path.starts_with("/dev/dri/card"); }

  host::HostNode node;
  policy::Key key;
};
std::vector<OtherNode> OtherNodes();

std::vector<host::OtherDriver> ShutDrivers(const policy::Layers& layers);

// A line for each driver that this host has, and that a file opens beside a rule which it undoes.
std::vector<std::string> OpenNodeWarnings(const policy::Layers& layers);

}  // namespace rdmashim::grant
