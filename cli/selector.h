// The SANDBOX argument, and asking this node's brokers that it selects.
#pragma once

#include "cli/answers.h"
#include "relay/messages.h"

namespace rdmashim::cli {

inline constexpr const char* kSelectorForms =
    "an id or the start of one, pid:N, job:N, account:NAME, user:NAME, pod:NAMESPACE/NAME, "
    "job:NAMESPACE/NAME or namespace:NAME";

// A sandbox that the scope may cover, and whose owner is not known, has a reply that says so.
absl::StatusOr<std::vector<control::Reply>> AskSelected(const relay::Scope& scope,
                                                        const control::Message& request);

// An Asker.
absl::StatusOr<Answers> AskThisNode(const std::optional<std::string>& selector,
                                    const control::Message& request);

}  // namespace rdmashim::cli
