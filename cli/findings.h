// What `rdmashim doctor` finds.
#pragma once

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
  // Adds `good` under the name of `bad` if the check holds, and otherwise `bad`.
  void Add(bool holds, const std::string& good, const Finding& bad) {
    all.push_back(holds ? Finding{bad.name, State::kOk, good} : bad);
  }

  // The status's message has the cause and then, after a semicolon, the remedy.
  void Add(const absl::Status& status, const std::string& good, const std::string& name,
           State state) {
    const std::string message(status.message());
    Add(status.ok(), good,
        {name, state, message.substr(0, message.find(';')), message.substr(message.find(';') + 1)});
  }

  std::vector<Finding> all;
};

// The operator's files, and the set-up of each engine that this host has.
void CheckEngines(Findings& findings);

// Tries a Slurm node's guard. Its absence is a failure if it is `expected`, and else a warning.
void CheckGuard(bool expected, Findings& findings);

}  // namespace rdmashim::cli
