// A whole policy, as the broker and the command hold it. docs/policy.md is the reference.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "policy/need.h"
#include "policy/range_set.h"
#include "policy/rules.h"

namespace rdmashim::policy {

// Indexed by verbs::Resource. Absent: no limit.
using Limits = std::array<std::optional<uint64_t>, static_cast<size_t>(verbs::Resource::kCount)>;

// What a rule of paths lists: addresses, numbers, or for peers both, the numbers being LIDs.
struct Listed {
  RangeSet<verbs::Gid> addresses;
  RangeSet<uint64_t> numbers;
  bool self = false;
  std::vector<std::string> written;  // each entry, as it is shown
};

struct GpuRules {
  std::optional<std::vector<std::string>> devices;  // indexes, UUIDs, PCI addresses; absent: all
  uint32_t capabilities = nvidia::kAny;
  bool names_dmabuf = false;  // if not, Rules::dmabuf is settled once the devices are known
  bool peermem = true;
  bool storage = true;
  bool gdrcopy = true;
};

// Default-constructed, it is the default policy.
struct Policy {
  // Fixed rules allow nothing. A limit allows a need whose level is within it.
  [[nodiscard]] bool Allows(const Need& need) const;

  [[nodiscard]] bool Has(Rule rule) const { return listed.contains(rule); }

  // Whether it has a rule that an unconnected QP would defeat.
  [[nodiscard]] bool RestrictsPaths() const;

  [[nodiscard]] bool AcceptsDriver(const std::string& version) const;

  bool enforce = true;                              // false: audit mode
  uint32_t accepted = 0;                            // bits of kGuarantees
  std::vector<std::string> accepted_drivers;        // NVIDIA versions or branches
  std::optional<std::vector<std::string>> devices;  // names, globs, PCI addresses; absent: all
  Rules rules;
  bool names_qp_types = false;
  std::map<Rule, Listed> listed;  // a rule that is absent allows everything
  Limits limits;
  GpuRules gpu;

  std::string audit_file;  // empty: none
  bool audit_all = false;
  std::shared_ptr<const Policy> ceiling;  // which has none itself

 private:
  [[nodiscard]] bool AllowsByItself(const Need& need) const;
};

inline constexpr std::string_view kSyslog = "syslog";

bool DeviceMatches(const std::string& pattern, std::string_view name, std::string_view pci_address);

// `gpu` is a need under Rule::kGpuDevices.
bool GpuMatches(const std::string& pattern, const Need& gpu);

}  // namespace rdmashim::policy
