// What the routing tables of this network namespace say of an address. No packet is sent.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "base/unique_fd.h"

namespace rdmashim::host {

struct Route {
  enum class Kind : uint8_t { kUnknown, kNone, kLocal, kOut };  // unknown: the kernel was not asked

  Kind kind = Kind::kUnknown;
  std::string netdev{};  // empty if it has several
  std::optional<std::array<uint8_t, 16>> gateway{};
};

// The addresses are GIDs. With `netdev`, only a route through that counts.
Route FindRoute(const std::array<uint8_t, 16>& peer,
                const std::optional<std::array<uint8_t, 16>>& source,
                const std::string& netdev = "");
// The same, on a socket that the caller keeps, and that is opened if need be.
Route FindRouteOn(UniqueFd& link, const std::array<uint8_t, 16>& peer,
                  const std::optional<std::array<uint8_t, 16>>& source = std::nullopt,
                  const std::string& netdev = "");

std::optional<uint32_t> MtuOf(const std::string& netdev);

}  // namespace rdmashim::host
