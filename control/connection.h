// One QP, as brokers report it. What is not known is absent or empty, and never zero.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"

namespace rdmashim::control {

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
};

// A broker may have tens of thousands, too many for a JSON value each. So they travel in one
// string, as in "a7b0f17;f18;". A row has the fields that differ from the row before, each as a
// letter and then a number, an index among the texts, or nothing for what is not known.
Json PackConnections(const std::vector<Connection>& connections);
// Throws Json::exception if they are malformed.
std::vector<Connection> UnpackConnections(const Json& packed);

// The sums of some connections. A rate is known if that of any of them is.
struct Traffic {
  // Throws Json::exception.
  static Traffic FromJson(const Json& json);
  [[nodiscard]] Json ToJson() const;
  void Add(const Traffic& more);

  uint64_t connections = 0;
  std::optional<uint64_t> sent_per_second{};
  std::optional<uint64_t> received_per_second{};
  uint64_t stalled = 0;
};

// Their Traffic, with `states` and `peers`.
Json SumConnections(const std::vector<Connection>& connections);

// A report's names for enum ib_qp_state, and then for a state that is not known.
inline constexpr auto kQpStateNames =
    std::to_array({"reset", "init", "rtr", "rts", "sqd", "sqe", "error", "unknown"});

template <typename T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace rdmashim::control
