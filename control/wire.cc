#include "control/wire.h"

#include <cstddef>

#include "base/fd_passing.h"
#include "base/unix_socket.h"

namespace rdmashim::control {
namespace {

constexpr size_t kHeaderBytes = offsetof(Frame, bytes);

}  // namespace

bool Send(int link, Kind kind, std::string_view body, int fd) {
  Frame frame;
  frame.protocol = kProtocol;
  frame.kind = kind;
  return SendWithFd(link, &frame, kHeaderBytes + body.copy(frame.bytes.data(), Frame::kMostBytes),
                    fd);
}

bool Receive(int link, Frame& frame, UniqueFd* fd) {
  const size_t size = ReceiveUpTo(link, &frame, kHeaderBytes + Frame::kMostBytes, fd);
  const bool valid = size >= kHeaderBytes && frame.protocol == kProtocol;
  frame.size = valid ? size - kHeaderBytes : 0;
  return valid;
}

bool Expect(int link, Kind kind, Frame& frame, const char* if_silent, Text& error, UniqueFd* fd) {
  const bool came = Receive(link, frame, fd);
  if (came && frame.kind == kind) return true;
  const std::string_view why = came && frame.kind == Kind::kError ? frame.body() : if_silent;
  error.Add("%.*s", static_cast<int>(why.size()), why.data());
  return false;
}

void LimitWaits(int link) {
  const timeval patience = {60, 0};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    setsockopt(link, SOL_SOCKET, option, &patience, sizeof patience);
}

UniqueFd Connect(std::string_view path) {
  UniqueFd link = UnixSocket(SOCK_SEQPACKET, path, SocketEnd::kConnected);
  if (link) LimitWaits(link.get());
  return link;
}

}  // namespace rdmashim::control
