// The words of the policy file, shared by its reader and by the messages that quote it.
#pragma once

#include <array>
#include <cstdint>

#include "nvidia/rows.h"
#include "verbs/schema.h"

namespace rdmashim::policy {

struct Word {
  verbs::Name<20> name;
  uint32_t value;
};

inline constexpr auto kRemoteRights = std::to_array<Word>({
    {"read", verbs::kAccessRemoteRead},
    {"write", verbs::kAccessRemoteWrite},
    {"atomic", verbs::kAccessRemoteAtomic},
});

inline constexpr uint32_t kRc = 1U << 0;
inline constexpr uint32_t kUc = 1U << 1;
inline constexpr uint32_t kUd = 1U << 2;
inline constexpr uint32_t kXrc = 1U << 3;
inline constexpr uint32_t kDriverType = 1U << 4;
inline constexpr uint32_t kRawPacket = 1U << 5;
inline constexpr auto kQpTypeWords = std::to_array<Word>({
    {"rc", kRc},
    {"uc", kUc},
    {"ud", kUd},
    {"xrc", kXrc},
    {"driver", kDriverType},
    {"raw_packet", kRawPacket},
});

// With these, user space writes each packet's path itself, where no rule can see it.
inline constexpr uint32_t kUnconnectedTypes = kUd | kDriverType | kRawPacket;

inline constexpr auto kCapabilityWords = std::to_array<Word>({
    {"compute", nvidia::kCompute},
    {"utility", nvidia::kUtility},
    {"graphics", nvidia::kGraphics},
    {"video", nvidia::kVideo},
    {"profiling", nvidia::kProfiling},
});

// Guarantees that `accept` can do without.
inline constexpr uint32_t kHiddenNodes = 1U << 0;
inline constexpr uint32_t kNetlinkView = 1U << 1;
inline constexpr uint32_t kNvidiaDriver = 1U << 2;
inline constexpr uint32_t kSharedSources = 1U << 3;
inline constexpr auto kGuarantees = std::to_array<Word>({
    {"hidden_nodes", kHiddenNodes},
    {"netlink_view", kNetlinkView},
    {"nvidia_driver", kNvidiaDriver},
    {"shared_sources", kSharedSources},
});

inline constexpr uint32_t kAudit = 0;
inline constexpr uint32_t kEnforce = 1;
inline constexpr uint32_t kObserve = 2;
inline constexpr auto kModes =
    std::to_array<Word>({{"enforce", kEnforce}, {"audit", kAudit}, {"observe", kObserve}});
inline constexpr auto kRecordChoices = std::to_array<Word>({{"all", 1}, {"refusals", 0}});
inline constexpr uint32_t kDevxVetted = 1;
inline constexpr uint32_t kDevxUnvetted = 2;
inline constexpr auto kDevxLevels =
    std::to_array<Word>({{"true", kDevxUnvetted}, {"false", 0}, {"vetted", kDevxVetted}});
inline constexpr auto kBooleans = std::to_array<Word>({{"true", 1}, {"false", 0}});

}  // namespace rdmashim::policy
