// Each confined container has a folder in /run/rdmashim: its edited bundle, its copy of the shim
// and its broker's socket. The broker locks it, and removes it when the container has gone.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/unique_fd.h"

namespace rdmashim::oci {

inline constexpr const char* kHookSubcommand = "rdmashim-hook";

// Named after a hash of the id, which is never part of a path. `root` is the runtime's --root.
absl::StatusOr<std::string> MakeStateFolder(const std::string& id, const std::string& root,
                                            UniqueFd& lock);

// Those of containers with this id. Runtimes with different roots may each have one.
std::vector<std::string> StateFolders(const std::string& id);

// Removes those of a container that the runtime does not have, unless it is being made.
void RemoveStaleFolders(const std::string& id, const std::string& root);

// Waits a few seconds for its broker to end, and kills it if a hook's daemon keeps it alive.
void RemoveStateFolder(const std::string& folder);

// For root alone, as an environment may hold secrets.
absl::Status WriteJson(const std::string& path, const nlohmann::json& json);

// Puts this process under the filter of the broker at the other end.
absl::Status JoinContainer(const UniqueFd& broker);

}  // namespace rdmashim::oci
