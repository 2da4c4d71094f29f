#include "host/interfaces.h"

#include <ifaddrs.h>
#include <netinet/in.h>

#include <memory>

namespace rdmashim::host {

std::vector<std::vector<std::byte>> InterfaceAddresses(int family) {
  std::vector<std::vector<std::byte>> addresses;
  ifaddrs* first = nullptr;
  if ((family != AF_INET && family != AF_INET6) || getifaddrs(&first) != 0) return addresses;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
  for (const ifaddrs* one = first; one != nullptr; one = one->ifa_next) {
    if (one->ifa_addr == nullptr || one->ifa_addr->sa_family != family) continue;
    const auto* bytes = reinterpret_cast<const std::byte*>(one->ifa_addr);
    addresses.emplace_back(
        bytes, bytes + (family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6)));
  }
  return addresses;
}

}  // namespace rdmashim::host
