// The entries of rdma.peers that name a peer by its owner, and not by its address.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/fields.h"

namespace rdmashim::policy {

// Whose a sandbox is, by its engine's word. An empty field matches nothing.
struct Identity {
  bool operator==(const Identity&) const = default;

  std::string owner{};  // a Slurm job with all its components, a pod, a container or a user
  std::string job{};    // a Slurm job's id, or a pod's job with its namespace
  std::string space{};  // a pod's namespace
  std::string account{};
  std::string user{};
  std::map<std::string, std::string> labels{};  // a pod's

  RDMASHIM_FIELDS(owner, job, space, account, user, labels)
};

inline constexpr const char* kSelfPeers = "self";
inline constexpr const char* kPodPeers = "pods:";

// Whether the entry is "job", "namespace", "account", "user" or begins with "pods:".
bool NamesOwners(absl::string_view entry);

// What follows "pods:", which is NAMESPACE/LABEL-SELECTOR, in the one form that entries are kept
// in. An error says what is expected instead.
absl::StatusOr<std::string> NormalizePods(absl::string_view text);

// The namespace of a "pods:" entry.
std::string NamespaceOf(absl::string_view entry);

// The entries by which `own` could name `far`, each followed by a line feed: whichever hold of
// "self", "job", "namespace", "account" and "user", and those "pods:" of `entries` that select it.
std::string NamesOf(const Identity& far, const Identity& own, std::span<const std::string> entries);

bool HasName(std::string_view names, std::string_view entry);

}  // namespace rdmashim::policy
