// The site's key, and the file that has it. docs/agent.md gives the format.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace rdmashim::agent {

using SiteKey = std::array<uint8_t, 32>;
// An agent calls with the first, and answers to each. So a site can change keys node by node.
using SiteKeys = std::vector<SiteKey>;

inline constexpr size_t kMostKeyFileBytes = 4096;

absl::StatusOr<SiteKey> NewKey();
// Names a key, and gives nothing of it away.
std::string KeyName(const SiteKey& key);

std::string KeyFileText(const SiteKeys& keys);
// Gives at least one. No error quotes the text.
absl::StatusOr<SiteKeys> ParseKeys(std::string_view text);

// Refuses a file that another user owns, or can read or write.
absl::StatusOr<SiteKeys> ReadKeyFile(const std::string& path);
// With a new key. The file appears whole, and never replaces one.
absl::Status MakeKeyFile(const std::string& path);

}  // namespace rdmashim::agent
