// The needs of a path. What its numbers mean differs by device, which is why the commands that
// carry one run in the broker.
#pragma once

#include <optional>

#include "broker/stages/vetting.h"
#include "host/port.h"
#include "verbs/address.h"

namespace rdmashim::broker {

// Every path, P_Key index and multicast group in a uverbs request.
void RequirePaths(Vetting& vetting, const host::RdmaDevice& device);

// `source` is the local GID, if the path has one.
void RequirePath(Vetting& vetting, const host::Port& port, const verbs::Path& path,
                 const std::optional<verbs::Gid>& source);

// `is_self` is asked only if the answer matters.
void RequirePeer(Vetting& vetting, policy::Need peer, const std::function<bool()>& is_self);

}  // namespace rdmashim::broker
