// What rdmashim-runtime and a container's broker say to each other, over a socket in the
// container's state folder that only root can open.
//
//   a runtime   -> kJoin;  <- a Confinement;  -> the listener;  <- one byte
//   the hook    -> kBegin; <- a ContainerReply
//   to a pod's  -> kAdd, and a Description with the folder's lock;  <- a BundlePlan and audit.file,
//                  or an error;  -> one byte with that file, if it is inherited;  then as for kJoin
//
// The runtime itself runs under the filter, so the container and each `exec` inherit it, and the
// container's own profile is a second filter on top. The kernel applies the stricter of the two.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "base/unix_socket.h"
#include "broker/notify/listener.h"
#include "oci/bundle.h"
#include "policy/policy_file.h"

namespace rdmashim::oci {

struct ContainerRequest {
  enum class Kind : uint32_t { kNone, kJoin, kBegin, kAdd };  // NOLINT(*-enum-size): no padding
  Kind kind;
  pid_t container = 0;  // for kBegin: its first process
};

using ContainerReply = std::array<char, 512>;  // why it cannot be confined, or empty

struct Description {     // NOLINT(bugprone-exception-escape): moving a Json does not throw
  std::string folder{};  // the broker removes it at the end, unless `keeps_folder`
  bool keeps_folder = false;
  nlohmann::json owner;
  std::vector<host::HostNode> nodes;
  std::vector<std::string> policies;  // their names, from the top
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Description, folder, keeps_folder, owner, nodes, policies)

// The edited copy of the process file of the `exec` that this process started.
std::string ExecFile(const std::string& folder, pid_t runtime);

UniqueFd ContainerSocket(const std::string& folder, SocketEnd end);

// Puts this process under the filter of the broker at the other end.
absl::Status JoinContainer(const UniqueFd& broker);

// The broker's side of one container.
struct Container {
  static ContainerRequest Receive(const UniqueFd& client);

  // Answers kJoin, but for the last byte. Null if the client has gone.
  [[nodiscard]] std::shared_ptr<const broker::Listener> TakeListener(const UniqueFd& client) const;
  static void Acknowledge(const UniqueFd& client);

  // Until the hook calls, only the runtime and the host's hooks run, and they may do as they would.
  // No node is handed out. Empty if the runtime has gone.
  [[nodiscard]] UniqueFd AwaitHook(const broker::Listener& listener, pid_t& process) const;
  // A runtime may ignore the spec's rules, and a hook may add to them.
  [[nodiscard]] absl::Status CheckDeviceCgroup(pid_t process) const;
  // After an error it waits, as the runtime still needs its bundle to take the container down.
  static void AnswerHook(const UniqueFd& hook, const absl::Status& status,
                         const broker::Listener& listener);

  void RemoveFolder(bool has_run) const;

  Description description;
  UniqueFd lock;  // on the folder, for as long as it is served
  UniqueFd server;
  protocol::Confinement confinement;
};

}  // namespace rdmashim::oci
