// One policy file, as the broker and the command hold it. docs/policy.md is the reference.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "policy/need.h"
#include "policy/range_set.h"
#include "policy/rules.h"

namespace rdmashim::policy {

// What a policy holds under one key. Which fields count depends on the key's Type.
struct Value {
  bool set_in_file = false;            // the file has the key
  bool unbounded = false;              // it allows everything
  uint64_t number = 0;                 // a limit, a choice, or the bits of some words
  std::vector<std::string> entries{};  // of a list, as they are shown
  RangeSet<verbs::Gid> addresses{};
  RangeSet<uint64_t> numbers{};  // for peers, the LIDs; for a map, the numbers that it lists
  bool self = false;             // for rdma.set.gid, "auto"
  std::vector<uint8_t> map{};    // what is used for each number that can be asked for
};

class Policy {
 public:
  // The default policy.
  Policy();
  static Policy AllowingAll();

  const Value& operator[](Key key) const { return values_[static_cast<size_t>(key)]; }
  Value& operator[](Key key) { return values_[static_cast<size_t>(key)]; }

  // Fixed rules allow nothing.
  [[nodiscard]] bool Allows(const Need& need) const;

  // Whether the key bounds anything.
  [[nodiscard]] bool Restricts(Key key) const { return !(*this)[key].unbounded; }
  // Whether it has any list of addresses or numbers.
  [[nodiscard]] bool ListsAddressesOrNumbers() const;
  // Whether it has a rule that an unconnected QP would defeat.
  [[nodiscard]] bool RestrictsPaths() const;

  [[nodiscard]] std::optional<uint64_t> Limit(verbs::Resource resource) const;

  // `guarantee` is a bit of kGuarantees.
  [[nodiscard]] bool Accepts(uint32_t guarantee) const {
    return ((*this)[Key::kAccept].number & guarantee) != 0;
  }
  [[nodiscard]] bool AcceptsDriver(const std::string& version) const;

  [[nodiscard]] bool enforce() const { return (*this)[Key::kMode].number == kEnforce; }
  [[nodiscard]] bool observe() const { return (*this)[Key::kMode].number == kObserve; }
  // As the file writes it.
  [[nodiscard]] const char* mode() const {
    return std::ranges::find(kModes, (*this)[Key::kMode].number, &Word::value)->name.c_str();
  }
  [[nodiscard]] bool audit_all() const { return (*this)[Key::kAuditRecord].number != 0; }
  [[nodiscard]] bool audit_flows() const { return (*this)[Key::kAuditFlows].number != 0; }
  [[nodiscard]] bool gpu_strict() const { return (*this)[Key::kGpuStrict].number != 0; }
  // A path, or kSyslog; empty if there is no log.
  [[nodiscard]] std::string audit_file() const {
    return Restricts(Key::kAuditFile) ? (*this)[Key::kAuditFile].entries[0] : "";
  }

  // The part that the shim can judge by.
  [[nodiscard]] RequestRules ToRequestRules() const;

 private:
  std::array<Value, kKeyCount> values_;
};

inline constexpr std::string_view kSyslog = "syslog";

// Entries of rdma.peers that name nodes; see hosts.h.
inline constexpr std::string_view kJobPeers = "job";
inline constexpr std::string_view kHostPeers = "host:";

}  // namespace rdmashim::policy
