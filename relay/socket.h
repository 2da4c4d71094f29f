// How a command speaks to its own node's agent, in the frames of control/wire.h.
//
//   a Command ->  [<- kChallenge  kProof ->]  <- kCommitting  <- a Report
//
// The agent asks no node unless it could send kCommitting, and may send kError instead.
#pragma once

#include "control/wire.h"
#include "relay/messages.h"

namespace rdmashim::relay {

inline constexpr const char* kSocketFolder = "/run/rdmashim-agent";
inline constexpr const char* kUsersSocket = "/run/rdmashim-agent/commands";
// So that no user can fill root's queue.
inline constexpr const char* kRootsSocket = "/run/rdmashim-agent/root-commands";

// What root's proof of being outside names, in place of a sandbox.
inline constexpr const char* kProofName = "agent";

bool SendWhole(int link, const Message& message);
// `frame` is the message's first. A kError becomes a Failure.
Message ReceiveWhole(int link, control::Frame& frame, size_t most_bytes);

// Returns a Report or a Failure.
Message AskOwnAgent(const Command& command);

}  // namespace rdmashim::relay
