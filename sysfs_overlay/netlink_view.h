// Answers a sandbox's RDMA netlink requests: the kernel's own answers, less what is not its to see.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "host/netlink.h"

namespace rdmashim::sysfs {

struct NetlinkView {
  // The datagrams that answer it, for a socket with this port id.
  [[nodiscard]] std::vector<std::string> Serve(const host::Message& request, uint32_t port) const;

  std::function<bool(const std::string& name)> shows_device;
  std::function<bool()> shows_cm;
  std::function<bool(pid_t thread)> owns_thread;
  // Told of each request that is refused, unless it is a probe.
  std::function<void(const std::string& command, int error)> refused;
  std::function<host::Answer(unsigned, bool, const host::Attributes&)> ask = host::AskKernel;
};

}  // namespace rdmashim::sysfs
