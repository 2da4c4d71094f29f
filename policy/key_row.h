// The columns of the table of policy keys, which is in keys.h.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "policy/words.h"
#include "verbs/schema.h"

namespace rdmashim::policy {

enum class Key : uint8_t;

// How a key is read, compared with a need, and printed; types.cc has a row for each. `learn` writes
// the keys of one TOML table in this order.
enum class Type : uint8_t {
  // Settings of the sandbox, which no command needs.
  kVersion,
  kChoice,  // one of some words
  kFlag,    // true or false
  kAccept,  // guarantees, and NVIDIA driver versions
  kLogFile,
  kMap,        // from the number that a program asks for to the one that is used
  kGidChoice,  // "auto", and prefixes

  // Rules. The comments say what a need of that type holds.
  kDeviceNames,  // `device` and `pci_address`
  kGpuIds,       // `value` is the index, `device` the UUID; and `pci_address`
  kWords,        // `value` has the bits of some words, any one of which is enough
  kPeers,        // `address`, or else `value` is a LID; and `self`
  kAddresses,    // `address`
  kPkeys,        // `value`
  kNumbers,      // `value`
  kHexNumbers,   // `value`
  kSwitch,       // nothing
  kLevel,        // `value` is that of a word, which includes the lower ones
  kMostObjects,  // `value` is how many the sandbox would then have
  kMostBytes,    // likewise

  // No key of the file, but a rule that no policy lifts. Audit mode enforces it too.
  kFixed,
};

// A type, with its parameters.
struct Syntax {
  // A rule of this kind is defeated by QPs whose packets the program addresses itself.
  [[nodiscard]] constexpr Syntax PathRule() const {
    Syntax syntax = *this;
    syntax.path_rule = true;
    return syntax;
  }

  Type type;
  std::span<const Word> words{};
  uint64_t most = 0;
  verbs::Resource resource = verbs::Resource::kNone;
  bool path_rule = false;
};

// The default of a key that bounds nothing while the file leaves it out.
inline constexpr std::optional<uint64_t> kUnbounded;

// What a layer's value becomes under the layer above. A need is put to each layer in any case, so
// this matters to the code that reads a value directly.
enum class Combine : uint8_t {
  kLowest,     // the lower one's, unchanged
  kInherit,    // the upper one's if the lower has none: "self", globs and prefixes do not intersect
  kIntersect,  // what both allow
  kOverrule,   // the upper one's, if it has one
  // These two apply even if the upper layer is in audit mode.
  kOnIfEither,  // on if either has it on
  kTopmost,     // the upper one's, if it has one
};

// What `rdmashim learn` writes.
enum class Learn : uint8_t {
  kNothing,
  kUsed,          // the values that commands needed, probes left out
  kUsedOrProbed,  // the same, but if there are none, those that were probed
  kPeak,          // the highest level
  kIfPresent,     // true if the host has such nodes, and otherwise nothing
};

// What a process's start settles for good, so that `apply` cannot tighten it in full, and a nested
// launch cannot change it.
enum class Settled : uint8_t {
  kLive,
  kGpuFilter,  // which calls the filter traps, and which nodes are guarded, where there is a GPU
  kOtherNode,  // whether another driver's node is guarded
  kLog,        // a nested launch shares its container's or its step's; `apply` can change it
};

// No column but the last has a default, so the compiler reports one that a new key leaves out.
struct KeyRow {
  // "rdma.limits" of "rdma.limits.qps", and "qps".
  [[nodiscard]] constexpr std::string_view table() const {
    return name.substr(0, name.size() - short_name().size() - (short_name() == name ? 0 : 1));
  }
  [[nodiscard]] constexpr std::string_view short_name() const {
    return name.substr(name.rfind('.') + 1);
  }

  [[nodiscard]] constexpr bool IsRule() const { return syntax.type >= Type::kDeviceNames; }
  [[nodiscard]] constexpr bool IsFixed() const { return syntax.type == Type::kFixed; }
  [[nodiscard]] constexpr bool IsLimit() const { return syntax.resource != verbs::Resource::kNone; }

  Key key;
  std::string_view name;
  Syntax syntax;
  std::optional<uint64_t> default_value;  // the default: a number, or the bits of some words
  Combine combine;
  Learn learn;
  Settled settled;
  // The errno of a refusal. A feature that is off answers as a device without it does. Never ENOTTY
  // or EPROTONOSUPPORT, which would make libibverbs try the legacy form of the command.
  int error;
  // The comment that `learn` writes above it. For a fixed rule, why it refuses; $1 is the value.
  std::string_view text{};
};

}  // namespace rdmashim::policy
