// The device numbers that no process of a sandbox may open by itself.
#pragma once

#include <sys/sysmacros.h>
#include <sys/types.h>

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "host/nodes.h"
#include "protocol/handshake.h"

namespace rdmashim::confine {

// The numbers of the RDMA nodes, given the text of /proc/devices.
std::vector<protocol::NodePattern> NodePatterns(const std::string& devices,
                                                std::optional<dev_t> cm_node);

// The numbers of that driver's nodes, present or yet to come.
std::vector<protocol::NodePattern> NodePatterns(const std::string& devices,
                                                const host::OtherDriver& driver);

inline protocol::NodePattern AllOfMajor(unsigned number) {
  return {makedev(number, 0), makedev(~0U, 0)};
}

inline bool IsAmong(std::span<const protocol::NodePattern> patterns, dev_t number) {
  return std::ranges::any_of(patterns, [number](const auto& one) { return one.Matches(number); });
}

}  // namespace rdmashim::confine
