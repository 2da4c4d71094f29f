// The kernel looks paths and addresses up in the namespaces of the thread that asks. The broker
// asks in its own, so it must not serve a process that has shut itself out of those.
#pragma once

#include <sys/types.h>

#include <string>

namespace rdmashim::broker {

// Whether the thread has the same device at `path` as the broker has at `source`.
bool HasNodeInRoot(pid_t thread, const std::string& path, const std::string& source);

bool SharesNetwork(pid_t thread);
bool SharesPids(pid_t thread);

inline constexpr const char* kOtherNetwork =
    "the process has left the sandbox's network namespace; start a sandbox in the new one";

}  // namespace rdmashim::broker
