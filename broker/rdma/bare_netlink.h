// RDMA netlink for a program without the shim, such as one that uses Go's netlink packages.
//
// It too gets a Unix socket to the broker, since with a real one it could ask the kernel anything.
// The broker then does what the shim's wrappers would: it answers the calls that carry an address.
#pragma once

#include <linux/seccomp.h>

#include "absl/container/flat_hash_map.h"
#include "base/mutex.h"
#include "broker/session/call.h"
#include "broker/stages/record.h"

namespace rdmashim::broker {

// Thread-safe.
class BareNetlink {
 public:
  // `first_fd` is confine::FirstNetlinkFd.
  BareNetlink(int first_fd, Recorder recorder) : first_fd_(first_fd), recorder_(recorder) {}

  // Makes `socket` the result of the call. It must be forgotten once the program has closed it.
  void Give(const Call& call, int socket, uint32_t port, bool close_on_exec);
  void Forget(uint32_t port);

  // A trapped bind, connect, setsockopt, getsockname, recvfrom or recvmsg.
  void Answer(const Call& call, const seccomp_data& data);

 private:
  Result Place(const Call& call, int socket, bool close_on_exec) const;
  void Explain(const Call& call, const char* consequence) const;

  const int first_fd_;
  const Recorder recorder_;
  Mutex<LockRank::kNetlinkPorts> mutex_;
  absl::flat_hash_map<uint64_t, uint32_t> ports_ ABSL_GUARDED_BY(mutex_);  // by the socket's inode
};

}  // namespace rdmashim::broker
