#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>

namespace rdmashim::audit {

// How a process is named in the records. A program can fake all but the pid.
struct Identity {
  static Identity Of(pid_t process);

  pid_t process = 0;
  std::string program;
  std::optional<uint32_t> rank;  // from its launcher's environment variable
};

// Whether a launcher outside started the process as one of several ranks on this node. A batch
// script, or a pod with one rank, has a rank number too, but all that it starts shares its sandbox.
bool IsOneOfSeveralRanks(pid_t process);

}  // namespace rdmashim::audit
