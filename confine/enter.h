// Confining the calling process. This allocates nothing, and needs no initialised libc.
#pragma once

#include "base/text.h"
#include "base/unique_fd.h"
#include "protocol/handshake.h"

namespace rdmashim::confine {

// Whether this process is under an rdmashim filter, be its broker alive or not.
bool IsConfined();

// Drops this process's privileges, applies the ruleset and the filter, and returns the listener.
UniqueFd Confine(const protocol::Confinement& confinement, int ruleset, Text& error);

// The filter alone, for an engine's process, which keeps its privileges.
UniqueFd InstallFilter(const protocol::Confinement& confinement, Text& error);

}  // namespace rdmashim::confine
