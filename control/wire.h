// The frames of the control protocol, on a SOCK_SEQPACKET socket. This needs only libc, so that the
// shim and Slurm's modules can join a sandbox with it.
//
//   a task     kJoin ->  <- kOffer   kListener ->   kBegin ->  <- kDone
//   an exec    kExec ->  and then the same
//   a launch   the same without kJoin, as it has started the broker itself
//   a container  Container ->  <- Plan   kJoin ->  <- kOffer   kListener ->
//   its hook   kBegin ->  <- kDone
//   an epilog  kStop ->  <- kDone
//   a command  a request ->  [<- kChallenge  kProof ->]  [<- kCommitting]  <- its answer
//
// The broker may send kError in place of any of its frames. messages.h has the typed messages.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "base/text.h"
#include "base/unique_fd.h"

namespace rdmashim::control {

// Raise it when a frame, a message or the registry changes.
inline constexpr uint16_t kProtocol = 8;

// The broker's socket in its entry of the registry, and a link to that in each state folder.
inline constexpr const char* kSocketName = "/socket";

enum class Kind : uint16_t {  // NOLINT(*-enum-size): the header has no padding
  kError,                     // the cause and the remedy
  kDone,
  kJoin,      // a policy's name or nothing, with the container's stream if that is the audit log
  kExec,      // the container's state folder
  kOffer,     // an Offer, with the Landlock ruleset if there is one
  kListener,  // with the seccomp listener
  kBegin,     // from a hook, the pid of the container's first process
  kStop,
  kChallenge,   // asks for a proof; see outside_proof.h
  kProof,       // with the proof's listener, if the caller could make one
  kCommitting,  // the change follows only if this could be sent
  kPart,        // the start or the middle of a message
  kMessage,     // the rest of it
};

struct Frame {
  static constexpr size_t kMostBytes = 32768;

  [[nodiscard]] std::string_view body() const { return {bytes.data(), size}; }
  // False unless the body is exactly one T.
  template <typename T>
  bool Unpack(T& value) const {
    if (size == sizeof value) std::memcpy(&value, bytes.data(), size);
    return size == sizeof value;
  }

  uint16_t protocol;
  Kind kind;
  std::array<char, kMostBytes> bytes;
  size_t size;  // not sent
};

template <typename T>
std::string_view BodyOf(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// A body that does not fit is cut off.
bool Send(int link, Kind kind, std::string_view body = {}, int fd = -1);

// False if no frame of this protocol came. Without `fd`, one that is passed never enters this
// process, where closing it could block.
bool Receive(int link, Frame& frame, UniqueFd* fd = nullptr);

// False if a frame of another kind came, or none. `error` then gets the broker's reason, or else
// `if_silent`.
bool Expect(int link, Kind kind, Frame& frame, const char* if_silent, Text& error,
            UniqueFd* fd = nullptr);

// Makes each send and receive give up after a minute.
void LimitWaits(int link);

// To the socket at this path, with LimitWaits. Empty if nobody listens.
UniqueFd Connect(std::string_view path);

}  // namespace rdmashim::control
