// One QP, as brokers report it. What is not known is absent or empty, and never zero.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "base/fields.h"
#include "base/json.h"
#include "verbs/address.h"

namespace rdmashim::control {

// The values of a path that [rdma.set] can change. One that goes by LID alone has only the last.
struct PathValues {
  bool operator==(const PathValues&) const = default;

  static PathValues Of(const verbs::Path& path) {
    if (!path.is_global) return {.service_level = path.service_level};
    return {path.sgid_index, path.traffic_class, path.service_level};
  }

  std::optional<uint8_t> gid_index{};
  std::optional<uint8_t> traffic_class{};
  uint8_t service_level = 0;

  RDMASHIM_FIELDS(gid_index, traffic_class, service_level)
};

inline Json ToJson(const PathValues& values) {
  const auto number = [](std::optional<uint8_t> one) { return one ? Json(*one) : Json(); };
  return {{"gid_index", number(values.gid_index)},
          {"traffic_class", number(values.traffic_class)},
          {"service_level", values.service_level}};
}

struct Connection {
  bool operator==(const Connection&) const = default;

  pid_t pid = 0;
  std::string program{};
  std::optional<uint32_t> rank{};
  std::string container{};
  std::string device{};
  std::optional<uint32_t> qp{};
  std::string type{};
  std::string state{};
  std::string source{};
  std::string peer{};  // an address, or "lid:N"
  std::optional<uint32_t> peer_qp{};
  uint64_t age_seconds = 0;
  std::optional<uint64_t> sent_per_second{};
  std::optional<uint64_t> received_per_second{};
  std::optional<bool> stalled{};
  std::string rule{};  // the key that refuses it, in the answer to a change
  std::optional<PathValues> used{};
  std::optional<PathValues> asked{};  // if the program has asked for another

  RDMASHIM_FIELDS(pid, program, rank, container, device, qp, type, state, source, peer, peer_qp,
                  age_seconds, sent_per_second, received_per_second, stalled, rule, used, asked)
};

// A report's names for enum ib_qp_state, and then for a state that is not known.
inline constexpr auto kQpStateNames =
    std::to_array({"reset", "init", "rtr", "rts", "sqd", "sqe", "error", "unknown"});

// How a sandbox is getting on; docs/operating.md defines them.
inline constexpr auto kActivities =
    std::to_array({"unknown", "moving", "idle", "suspended", "stalled"});

}  // namespace rdmashim::control
