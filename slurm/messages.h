// What a task and its job's broker say to each other, over a socket that only root can open.
//
//   task   -> a Request     as root
//   broker -> an Answer
//   task   -> the listener
//   task   -> one byte      once it is in its cgroup
//   broker -> an Error
//
// A job outlives an upgrade, so these must not change without a new kMessageVersion.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "base/unique_fd.h"
#include "protocol/handshake.h"

namespace rdmashim::slurm {

// The job's id follows.
inline constexpr const char* kJobFolder = "/run/rdmashim/job-";
inline constexpr const char* kJobSocket = "/socket";
// There instead of the socket, if the broker could not start.
inline constexpr const char* kJobError = "/error";
// A link to the cgroup that holds the job's steps, which need not have its id in it.
inline constexpr const char* kJobCgroup = "/cgroup";

inline constexpr uint16_t kMessageVersion = 1;

using Error = std::array<char, 900>;  // empty if there is none

struct Request {
  enum class Kind : uint16_t { kJoin, kStop };  // NOLINT(*-enum-size): no padding
  uint16_t version = kMessageVersion;
  Kind kind = Kind::kJoin;
  std::array<char, 128> policy{};  // the name that --rdma-policy gave
};

struct Answer {
  Error error{};
  std::array<char, 1024> shim{};
  protocol::Confinement confinement{};
};

// What `rdmashim slurm login` prints.
struct Login {
  uint32_t job;                       // 0 if it is in none
  protocol::Confinement confinement;  // for that case; empty if the user is exempt
};

inline constexpr const char* kNoBroker =
    "this job's broker is not running on this node; submit the job again, and if that fails too, "
    "have `rdmashim doctor` run there";

inline void CopyText(const char* text, std::span<char> to) {
  to[std::string_view(text).copy(to.data(), to.size() - 1)] = '\0';
}

// Sends the first message. Empty, with the reason in answer.error, if the task may not start.
UniqueFd AskBroker(uint32_t job, const char* policy, Answer& answer);

}  // namespace rdmashim::slurm
