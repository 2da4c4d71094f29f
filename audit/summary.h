// All that a sandbox has needed and been refused, in bounded memory. It becomes the `summary`
// record, and the policy that `rdmashim learn` writes.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "policy/policy.h"
#include "policy/verdict.h"

namespace rdmashim::audit {

// By policy::Outcome.
inline constexpr std::array<const char*, 3> kVerdicts = {"allowed", "refused", "would_refuse"};

// An entry of a record's `needs`.
Json NeedToJson(const policy::Need& need);

// Not thread-safe.
class Summary {
 public:
  // The most distinct values that are kept under one key.
  static constexpr size_t kMostPeers = 32768;
  static constexpr size_t kMostValues = 1024;
  // Syslog daemons need take only 2,048 bytes, with their own header (RFC 5424, 6.1).
  static constexpr size_t kLongestPart = 1900;

  // Takes the needs of one command that ran. `job_peers` has the addresses of the job's nodes.
  void Add(std::span<const policy::Need> needs, const policy::Value& job_peers);
  // Turns one need that was added into a probe, as what it made has gone unused.
  void Withdraw(const policy::Need& need);
  void CountRefusals(policy::Key rule, policy::Outcome verdict, uint64_t count);
  void Merge(const Summary& other);

  // Rises whenever the record would say something new.
  [[nodiscard]] uint64_t changes() const { return changes_; }

  // The record, in parts that each begin with the fields of `head`.
  [[nodiscard]] std::vector<std::string> Parts(const Json& head,
                                               const std::vector<std::string>& accept) const;
  // A commented policy file.
  [[nodiscard]] std::string Policy() const;

 private:
  // What tells one need from another.
  struct Distinct {
    auto operator<=>(const Distinct&) const = default;
    static Distinct Of(const policy::Need& need);

    policy::Key key;
    uint64_t value;
    decltype(policy::Need::address) address;
    std::string device;
    bool self;
    bool job;
    bool firmware;
    std::string names;
  };
  struct Use {
    uint64_t commands = 0;  // that were no probes
    std::string pci_address;
  };
  struct Peak {
    uint64_t level = 0;
    uint64_t by_verbs = 0;  // the highest that a command other than DEVX's reached
  };

  void Note(Distinct distinct, uint64_t commands, std::string_view pci_address);
  void Raise(size_t key, Peak peak);
  static policy::Need NeedOf(const Distinct& distinct, const Use& use);

  std::map<Distinct, Use> needs_;
  std::array<uint32_t, policy::kKeyCount> values_{};  // how many of needs_ are under each key
  std::array<Peak, policy::kKeyCount> peaks_{};
  // Commands whose need found no room, by key and by whether the peer was one of the job's nodes.
  std::map<std::pair<policy::Key, bool>, uint64_t> left_out_;
  std::map<std::pair<policy::Key, policy::Outcome>, uint64_t> refusals_;
  uint64_t changes_ = 0;
};

// Whether the need is of a peer that the agent has found in the job, or that `job_peers` has.
bool IsAmongJobPeers(const policy::Need& need, const policy::Value& job_peers);

}  // namespace rdmashim::audit
