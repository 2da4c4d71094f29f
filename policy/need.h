// One thing that a command asks of the policy, in the policy file's own terms.
//
// Every rule has the form "what is needed must be among what is listed". So one vocabulary serves
// for enforcing, for the audit log, for checking a log against another policy, and for learning.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "policy/keys.h"
#include "verbs/address.h"

namespace rdmashim::policy {

// One column of the table, so that the shim does not get the rest, which would need relocating.
inline constexpr std::array<uint8_t, kKeyCount> kErrors = [] {
  std::array<uint8_t, kKeyCount> errors{};
  std::ranges::transform(kKeys, errors.begin(), &KeyRow::error);
  return errors;
}();

// Some of a sandbox's layers, a bit for each; see layers.h.
using LayerSet = uint32_t;
inline constexpr LayerSet kAllLayers = UINT32_MAX;

// Which fields count depends on the key's Type. It does not own its strings.
struct Need {
  Key key = Key::kCount;
  uint64_t value = 0;
  std::optional<verbs::Gid> address{};
  std::string_view device{};
  std::string_view pci_address{};
  bool self = false;   // the peer is the same owner's, at one of the sandbox's own addresses
  bool job = false;    // the peer is of the sandbox's job; in a log, or on one of that job's nodes
  bool probe = false;  // a library is only looking, so a refusal is silent
  int error = 0;       // if not the key's own
  // For a device or GPU of the host, the grant has settled this, so that a rename cannot change it.
  std::optional<LayerSet> refused_by{};
  std::string_view names{};  // the other entries that name the peer's owner; see identity.h

  [[nodiscard]] constexpr int Error() const {
    return error != 0 ? error : kErrors[static_cast<size_t>(key)];
  }
};

}  // namespace rdmashim::policy
