// The site's list of its nodes' addresses, by which rdma.peers can name nodes.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "policy/policy.h"

namespace rdmashim::policy {

inline constexpr const char* kHostsPath = "/etc/rdmashim/hosts";

// The names in a list as Slurm writes it, such as "login,gpu[01-16,20]", in lower case. An error
// says what is expected instead.
absl::StatusOr<std::vector<std::string>> ExpandHostList(const std::string& list);

class Hosts {
 public:
  // An error begins with `path` and the line.
  static absl::StatusOr<Hosts> Parse(std::string_view text, const std::string& path);
  static absl::StatusOr<Hosts> Read();

  [[nodiscard]] size_t size() const { return nodes_.size(); }

  // Adds the addresses and LIDs of the nodes in the list. It is an error if one has no line.
  absl::Status AddTo(Value& peers, const std::string& list) const;

  // The node that has this address or "lid:N"; empty if none has.
  [[nodiscard]] std::string NameOf(const std::string& peer) const;

 private:
  struct Node {
    std::vector<RangeSet<verbs::Gid>::Range> addresses;
    std::vector<RangeSet<uint64_t>::Range> lids;
  };

  std::map<std::string, Node> nodes_;
  // Nearly every entry is a single address, and a report may look thousands up.
  std::map<verbs::Gid, std::string> by_address_;
};

// Gives the "job" and "host:" entries of rdma.peers their addresses. Without `job_nodes`, "job"
// stands for none.
absl::Status ResolvePeers(Policy& policy, const std::optional<std::string>& job_nodes);

}  // namespace rdmashim::policy
