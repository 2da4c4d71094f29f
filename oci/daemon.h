// A container's broker. It runs on the host, and is reached over a socket that only root can open.
//
//   joining runtime -> kJoin;  <- a Confinement;  -> the listener;  <- one byte
//   the hook        -> kBegin; <- a ContainerReply
//
// The runtime itself runs under the filter, so the container and each `exec` inherit it, and the
// container's own profile is a second filter on top. The kernel applies the stricter of the two.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <string>

#include "audit/destination.h"
#include "audit/log.h"
#include "base/unix_socket.h"
#include "broker/configure.h"

namespace rdmashim::oci {

struct ContainerRequest {
  enum class Kind : uint32_t { kNone, kJoin, kBegin };  // NOLINT(*-enum-size): no padding
  Kind kind;
  pid_t container = 0;  // for kBegin: its first process
};

using ContainerReply = std::array<char, 512>;  // why it cannot be confined, or empty

struct Container {
  std::string folder;  // the broker removes it at the end, unless `keeps_folder`
  bool keeps_folder;
  UniqueFd lock;  // on the folder, for as long as the broker lives
  UniqueFd server;
  policy::PolicyFiles policy;
  broker::Options options;
  protocol::Confinement confinement;
  uint64_t capabilities;  // the container's bounding set
  std::optional<audit::Destination> log;
};

// The edited copy of the process file of the `exec` that this process started.
std::string ExecFile(const std::string& folder, pid_t runtime);

UniqueFd ContainerSocket(const std::string& folder, SocketEnd end);

[[noreturn]] void RunContainerDaemon(Container container);

}  // namespace rdmashim::oci
