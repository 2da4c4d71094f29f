// The SANDBOX argument, and asking the brokers that it selects.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "control/client.h"

namespace rdmashim::cli {

inline constexpr const char* kSelectorForms =
    "an id or the start of one, pid:N, job:N, account:NAME, user:NAME, pod:NAMESPACE/NAME, "
    "job:NAMESPACE/NAME or namespace:NAME";

// Without a selector it asks all. With one there is at least one reply. A sandbox that it may
// cover, and whose owner is not known, has a reply that says so.
absl::StatusOr<std::vector<control::Reply>> AskSelected(const std::optional<std::string>& selector,
                                                        const control::Message& request);

// Names on stderr each sandbox that gave no answer, and returns a command's status: 0 if none did.
int ReportMissed(const std::vector<control::Reply>& replies);

// Adds `unanswered`, with their ids, and `missed`, with the reason for each.
void AddMissed(const std::vector<control::Reply>& replies, Json& report);

}  // namespace rdmashim::cli
