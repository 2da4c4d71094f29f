// What `rdmashim doctor` finds.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace rdmashim::cli {

enum class State : uint8_t { kOk, kWarn, kFail };

struct Finding {
  std::string name;
  State state;
  std::string text;
  std::string remedy{};
};

class Findings {
 public:
  void Holds(const std::string& name, const std::string& text) {
    all.push_back({name, State::kOk, text});
  }

  void Warn(const std::string& name, const std::string& text, const std::string& remedy) {
    all.push_back({name, State::kWarn, text, remedy});
  }
  void Fail(const std::string& name, const std::string& text, const std::string& remedy) {
    all.push_back({name, State::kFail, text, remedy});
  }
  // Adds `good` under the name of `bad` if the check holds, and otherwise `bad`.
  void Add(bool holds, const std::string& good, const Finding& bad) {
    all.push_back(holds ? Finding{bad.name, State::kOk, good} : bad);
  }

  // The status's message has the cause and then, after a semicolon, the remedy.
  void Add(const absl::Status& status, const std::string& good, const std::string& name,
           State state) {
    const std::string message(status.message());
    const size_t end = std::min(message.find("; "), message.size());
    Add(status.ok(), good,
        {name, state, message.substr(0, end), message.substr(std::min(end + 2, message.size()))});
  }

  std::vector<Finding> all;
};

// The engines that start sandboxes on this host.
struct Imposed {
  [[nodiscard]] bool any() const { return jobs || containers; }

  bool jobs = false;
  bool containers = false;
};

// Each of these three returns whether its subject uses rdmashim here.
bool CheckContainerEngines(Findings& findings);
bool CheckSlurm(Findings& findings);
bool CheckPamModule(Findings& findings);

// Whether each service that runs users' code on a Slurm node has the PAM module.
void CheckLogins(Findings& findings);

// Tries a Slurm node's guard. Its absence is a failure if it is `expected`, and else a warning.
void CheckGuard(bool expected, Findings& findings);

// The operator's files, and a trial start under them.
void CheckSite(Imposed imposed, Findings& findings);

// Whether a site's file has peers = ["job"] with no agent to say who that is, and whether the hosts
// file has Slurm's nodes in its place.
bool AnyFileNamesJobsNodes();
void CheckHostsOfJobs(Findings& findings);

}  // namespace rdmashim::cli
