#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace rdmashim::agent {

inline constexpr uint16_t kLinkPort = 9478;
inline constexpr uint16_t kMetricsPort = 9477;

struct Endpoint {
  bool operator==(const Endpoint&) const = default;

  // HOST:PORT, or [ADDRESS]:PORT for IPv6.
  [[nodiscard]] std::string Text() const;

  std::string host;   // a name or an address
  uint16_t port = 0;  // to a listener, 0 is any that is free
};

// Takes what Text gives, or only its host.
absl::StatusOr<Endpoint> ParseEndpoint(std::string_view text, uint16_t default_port);

}  // namespace rdmashim::agent
