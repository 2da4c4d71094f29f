#include "slurm/messages.h"

#include <fcntl.h>
#include <sys/socket.h>

#include "base/fd_passing.h"
#include "base/text.h"
#include "base/unix_socket.h"

namespace rdmashim::slurm {

UniqueFd AskBroker(uint32_t job, const char* policy, Answer& answer) {
  UniqueFd link =
      UnixSocket(SOCK_SEQPACKET, Text().Add("%s%u%s", kJobFolder, job, kJobSocket).view(),
                 SocketEnd::kConnected);
  const timeval timeout = {60, 0};
  setsockopt(link.get(), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
  Request request;
  CopyText(policy, request.policy);
  UniqueFd none;
  if (SendWithFd(link.get(), &request, sizeof request, -1) &&
      ReceiveWithFd(link.get(), &answer, sizeof answer, none)) {
    return answer.error[0] == '\0' ? std::move(link) : UniqueFd();
  }
  answer = {};
  const UniqueFd file(
      open(Text().Add("%s%u%s", kJobFolder, job, kJobError).c_str(), O_RDONLY | O_CLOEXEC));
  if (read(file.get(), answer.error.data(), answer.error.size() - 1) <= 0)
    CopyText(kNoBroker, answer.error);
  return {};
}

}  // namespace rdmashim::slurm
