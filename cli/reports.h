// The subcommands that print a report. Each returns the exit status.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/answers.h"
#include "cli/run.h"
#include "cli/top_view.h"
#include "policy/policy_file.h"

namespace rdmashim::cli {

enum class Output : uint8_t { kText, kJson, kPrometheus };

// `rdmashim check`. With audit logs, 1 means that the policy would have refused some of them.
int Check(const policy::PolicySources& sources, const std::vector<std::string>& against,
          Output output);

// `rdmashim topo`. `capture` holds a copy of /sys, or is empty for the host's own.
int Topo(const LaunchOptions& options, const std::string& capture, Output output);

// `rdmashim doctor`. `program` may be empty. 1 means that a check failed.
int Doctor(const std::string& program, Output output);

// `rdmashim addresses`. An empty name stands for the host's.
int Addresses(std::string name, Output output);

// `rdmashim status`. From this and the next two, 1 means that some sandbox or node gave no answer.
int Status(const Asker& ask, const std::optional<std::string>& selector, Output output);

// `rdmashim connections`, of one sandbox or of all, with rates over so many seconds.
int Connections(const Asker& ask, const std::optional<std::string>& selector, double seconds,
                Output output);

// `rdmashim top`, which is drawn afresh after so many seconds. Without a terminal it prints once.
int Top(const Asker& ask, const TopLayout& layout, double seconds, Output output);

}  // namespace rdmashim::cli
