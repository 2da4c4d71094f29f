// Preloaded into both ends of `perftest -R` on one node. Its client does not wait for the server's
// second listener, and version 4.5 crashes as it tries again. So each connect waits for a listen.
#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <sys/stat.h>
#include <unistd.h>

#include <string>

namespace {

std::string SignOf(const sockaddr_in& address) {
  return "/tmp/perftest-listens-" + std::to_string(address.sin_port);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] int rdma_listen(rdma_cm_id* id, int backlog) {
  const auto real = reinterpret_cast<decltype(&rdma_listen)>(dlsym(RTLD_NEXT, "rdma_listen"));
  const int result = real(id, backlog);
  if (result == 0) mkdir(SignOf(id->route.addr.src_sin).c_str(), 0700);
  return result;
}

extern "C" [[gnu::visibility("default")]] int rdma_connect(rdma_cm_id* id, rdma_conn_param* param) {
  const auto real = reinterpret_cast<decltype(&rdma_connect)>(dlsym(RTLD_NEXT, "rdma_connect"));
  while (rmdir(SignOf(id->route.addr.dst_sin).c_str()) != 0) usleep(1000);
  return real(id, param);
}
