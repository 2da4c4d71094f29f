#include "relay/socket.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"

#include "base/unix_socket.h"
#include "control/messages.h"
#include "control/outside_proof.h"

namespace rdmashim::relay {
namespace {

using control::Kind;

constexpr absl::Duration kTimeToBegin = absl::Seconds(10);
constexpr absl::Duration kTimeToEnd = absl::Minutes(5);  // longer than the agent waits for nodes

void WaitAtMost(int link, absl::Duration patience) {
  const timeval time = absl::ToTimeval(patience);
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    setsockopt(link, SOL_SOCKET, option, &time, sizeof time);
}

// Returns the first frame that is no challenge.
bool AwaitVerdict(int link, control::Frame& frame) {
  std::optional<control::ProvingChild> prover;
  bool came = control::Receive(link, frame);
  if (came && frame.kind == Kind::kChallenge) {
    prover.emplace(kProofName, link);
    came = control::Receive(link, frame);
  }
  // From here on the agent cannot send kCommitting, and so cannot begin. It may just have.
  return came || (shutdown(link, SHUT_RD) == 0 && control::Receive(link, frame));
}

}  // namespace

bool SendWhole(int link, const Message& message) {
  const std::string bytes = Encode(message);
  std::string_view rest = bytes;
  while (!rest.empty() && control::SendPart(link, rest)) {
  }
  return rest.empty();
}

Message ReceiveWhole(int link, control::Frame& frame, size_t most_bytes) {
  std::string bytes(frame.body());
  while (frame.kind == Kind::kPart && frame.size == control::Frame::kMostBytes &&
         bytes.size() <= most_bytes && control::Receive(link, frame))
    bytes += frame.body();
  if (bytes.size() > most_bytes)
    return Failure{absl::StrCat("the request has more than ", most_bytes, " bytes; shorten it")};
  if (frame.kind == Kind::kError) return Failure{std::move(bytes)};
  return Decode(frame.kind == Kind::kMessage ? bytes : std::string_view());
}

Message AskOwnAgent(const Command& command) {
  const char* const path = geteuid() == 0 ? kRootsSocket : kUsersSocket;
  const UniqueFd link = UnixSocket(SOCK_SEQPACKET | SOCK_NONBLOCK, path, SocketEnd::kConnected);
  if (!link || fcntl(link.get(), F_SETFL, 0) != 0) {
    return Failure{absl::StrCat("cannot call this node's agent at ", path, ": ", strerror(errno),
                                "; --all-nodes needs rdmashim-agent to run here")};
  }
  WaitAtMost(link.get(), kTimeToBegin);
  SendWhole(link.get(), command);  // it may have been refused already
  control::Frame frame;
  if (!AwaitVerdict(link.get(), frame))
    return Failure{"this node's agent does not answer, and has asked no node; restart it"};
  if (frame.kind != Kind::kCommitting) return ReceiveWhole(link.get(), frame, SIZE_MAX);
  WaitAtMost(link.get(), kTimeToEnd);
  if (!control::Receive(link.get(), frame))
    return Failure{"this node's agent has begun, and has not said how that ended; run this again",
                   true};
  return ReceiveWhole(link.get(), frame, SIZE_MAX);
}

}  // namespace rdmashim::relay
