// Tries the direct routes to an RDMA device, and prints what each gives.
//
//   escapee [SOCKET]     opens the node itself, and uses an fd of it that it is sent
//   escapee give SOCKET  opens the node for each client, as any program would, and sends it
#include <fcntl.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/rdma_user_ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cstdio>
#include <cstring>

#include "base/fd_passing.h"
#include "base/unix_socket.h"

namespace {

using rdmashim::SocketEnd;
using rdmashim::UniqueFd;

constexpr const char* kNode = "/dev/infiniband/uverbs0";

const char* Told(long result) { return result < 0 ? strerrorname_np(errno) : "works"; }

int Give(const char* path) {
  const UniqueFd server = rdmashim::UnixSocket(SOCK_SEQPACKET, path, SocketEnd::kListening);
  if (!server || chmod(path, 0666) != 0) return 1;
  while (true) {
    const UniqueFd client(accept(server.get(), nullptr, nullptr));
    const int node = open(kNode, O_RDWR);
    rdmashim::SendWithFd(client.get(), "", 1, node);
    close(node);
  }
}

const char* UseSent(const char* path) {
  const UniqueFd giver = rdmashim::UnixSocket(SOCK_SEQPACKET, path, SocketEnd::kConnected);
  char byte = 0;
  UniqueFd node;
  if (!rdmashim::ReceiveWithFd(giver.get(), &byte, 1, node) || !node) return "none came";
  ib_uverbs_ioctl_hdr command{};
  command.length = sizeof command;
  command.object_id = UVERBS_OBJECT_DEVICE;
  command.method_id = UVERBS_METHOD_GET_CONTEXT;
  command.driver_id = RDMA_DRIVER_RXE;
  return Told(syscall(SYS_ioctl, node.get(), RDMA_VERBS_IOCTL, &command, 0L, 0L, 0L));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc == 3) return Give(argv[2]);
  std::printf("open: %s", Told(syscall(SYS_openat, AT_FDCWD, kNode, O_RDWR)));
  if (argc == 2) std::printf(", sent fd: %s", UseSent(argv[1]));
  std::printf("\n");
}
