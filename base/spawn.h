#pragma once

namespace rdmashim {

// Runs a program as no child of the caller, so that neither wait() nor SIGCHLD ever shows it. It
// keeps `inherited_fd` across the exec, and starts with every signal blocked. Allocates nothing.
// On failure, sets errno.
bool SpawnOrphan(const char* program, const char* const* argv, const char* const* envp,
                 int inherited_fd);

}  // namespace rdmashim
