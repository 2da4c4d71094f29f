// The site's list of its nodes' addresses, by which rdma.peers can name nodes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "policy/policy.h"

namespace rdmashim::policy {

inline constexpr const char* kHostsPath = "/etc/rdmashim/hosts";

// The most names in one list, and in all the "host:" entries of one policy file.
inline constexpr size_t kMostHosts = 1 << 17;

// The names in a list as Slurm writes it, such as "login,gpu[01-16,20]", in lower case. An error
// says what is expected instead.
absl::StatusOr<std::vector<std::string>> ExpandHostList(const std::string& list);

// Validates a list without expanding it, and adds the number of its names to `total`. It is an
// error if that exceeds kMostHosts.
absl::Status CountHostList(const std::string& list, size_t& total);

struct HostLine {
  // Replaces the fields, and reuses their memory. A blank line or a comment has no name.
  absl::Status Parse(absl::string_view text);

  std::string name;  // in lower case
  std::vector<RangeSet<verbs::Gid>::Range> addresses;
  std::vector<RangeSet<uint64_t>::Range> lids;
};

// Adds the addresses and LIDs of the nodes that the "job" and "host:" entries name, in one pass
// over the file. It is an error if a node has no line, or if any line is malformed.
absl::Status AddNamedPeers(Value& peers, const std::optional<std::string>& job_nodes,
                           const std::string& path);

// AddNamedPeers for rdma.peers and the site's file. Without `job_nodes`, "job" stands for none.
absl::Status ResolvePeers(Policy& policy, const std::optional<std::string>& job_nodes);

// An index of the whole file by address and LID, for reports that name thousands of peers.
class HostNames {
 public:
  static absl::StatusOr<HostNames> Read(const std::string& path = kHostsPath);

  // The node that has this address or "lid:N"; empty if none has. A node that has just that address
  // or LID comes before one that has a range, and an earlier line before a later.
  [[nodiscard]] std::string NameOf(const std::string& peer) const;

 private:
  template <typename T>
  struct Entry {
    T first;
    T last;
    uint32_t name;  // an index of names_
    uint32_t furthest =
        0;  // of the entries up to this one, the index of that with the highest `last`
  };

  std::vector<std::string> names_;
  std::vector<Entry<verbs::Gid>> addresses_;
  std::vector<Entry<uint64_t>> lids_;
};

}  // namespace rdmashim::policy
