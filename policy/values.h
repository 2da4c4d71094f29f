// The values of the policy file, as people write them. An error says what is expected instead.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "policy/need.h"
#include "policy/range_set.h"
#include "policy/words.h"
#include "verbs/address.h"

namespace rdmashim::policy {

// Letter case and surrounding space do not matter in any of these.

absl::StatusOr<uint32_t> ParseWord(absl::string_view text, std::span<const Word> words);

// Decimal, or hexadecimal after "0x".
absl::StatusOr<uint64_t> ParseNumber(absl::string_view text, uint64_t most);

// "64GiB" and "64g" are binary, as in Docker; "64 GB" is decimal; a plain number is bytes.
absl::StatusOr<uint64_t> ParseSize(absl::string_view text);

// An IPv4 or IPv6 address or a GID, with or without a prefix length.
absl::StatusOr<RangeSet<verbs::Gid>::Range> ParsePrefix(absl::string_view text);

// What follows "lid:": "7" or "1-48".
absl::StatusOr<RangeSet<uint64_t>::Range> ParseLids(absl::string_view text);

// Uses the largest binary unit that is exact.
std::string FormatSize(uint64_t bytes);
std::string FormatAddress(const verbs::Gid& address);

// The names of the words whose bits are set.
std::vector<std::string> WordsIn(uint32_t bits, std::span<const Word> words);

// An index, a UUID or a PCI address, as GpuMatches wants it.
absl::StatusOr<std::string> ParseGpu(const std::string& text);

// `pattern` is a name, a glob or a PCI address.
bool DeviceMatches(const std::string& pattern, std::string_view name, std::string_view pci_address);

// `gpu` is a need under Key::kGpuDevices.
bool GpuMatches(const std::string& pattern, const Need& gpu);

}  // namespace rdmashim::policy
