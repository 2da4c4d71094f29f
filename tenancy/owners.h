// From an object's creator, as the kernel names it, to its owner.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "control/peers.h"
#include "control/registry.h"

namespace rdmashim::tenancy {

// The owner of a voluntary sandbox, and of a process that is in none.
policy::Identity IdentityOfUser(uid_t user);

struct Creator {
  policy::Identity identity;
  std::string sandbox{};  // if it is in an imposed one
};

// Nothing if the thread has gone, or this user may not look at it.
std::optional<Creator> CreatorOf(pid_t thread);

// Whoever listens on that TCP port of this node's over iWARP, or has connected from it.
std::optional<Creator> CreatorOfTcpPort(const control::Address& address, uint32_t port);

// The first of these sandboxes whose broker has the QP. It may block for seconds.
std::optional<std::string> AskWhoHas(std::vector<control::Entry> sandboxes, control::HasQp qp);

}  // namespace rdmashim::tenancy
