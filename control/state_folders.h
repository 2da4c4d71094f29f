// Each imposed sandbox has a folder in /run/rdmashim, which its broker keeps locked and removes
// when it ends. So one that is there and unlocked tells of a broker that died.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "base/json.h"
#include "base/unique_fd.h"

namespace rdmashim::control {

inline constexpr const char* kStateRoot = "/run/rdmashim";

UniqueFd OpenStateFolder(const std::string& folder);

// Waits a few seconds for the broker to let go of the folder. Returns whether it has.
bool AwaitUnlocked(const std::string& folder, int seconds);

// The broker says whose the folder is once it serves, and takes that back as it ends in good order.
absl::Status MarkServing(const std::string& folder, const std::string& sandbox_id,
                         const Json& owner);
void MarkEnded(const std::string& folder);

// The id and the owner of each sandbox whose broker has died. Only root can list them.
Json DeadSandboxes();

}  // namespace rdmashim::control
