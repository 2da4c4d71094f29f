// JSON over a SOCK_SEQPACKET socket, one value a message.
#pragma once

#include <sys/socket.h>

#include <string>

#include "base/fd_passing.h"
#include "base/json.h"

namespace rdmashim {

inline bool SendJson(const UniqueFd& socket, const Json& message, int fd = -1) {
  const std::string text = Dump(message);
  return SendWithFd(socket.get(), text.data(), text.size(), fd);
}

// Receives one message. The result is not an object if none came.
inline Json ReceiveJson(const UniqueFd& socket, UniqueFd& fd) {
  const ssize_t size = TEMP_FAILURE_RETRY(recv(socket.get(), nullptr, 0, MSG_PEEK | MSG_TRUNC));
  std::string text(static_cast<size_t>(std::max<ssize_t>(size, 0)), '\0');
  if (text.empty() || !ReceiveWithFd(socket.get(), text.data(), text.size(), fd)) return nullptr;
  return Json::parse(text, nullptr, false);
}

}  // namespace rdmashim
