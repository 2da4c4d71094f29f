#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace rdmashim::host {

struct Installation {
  std::string command;  // the one that is running
  std::string library;
};

// The library stands beside the commands in a build tree, and at a fixed distance once installed.
absl::StatusOr<Installation> FindInstallation();

}  // namespace rdmashim::host
