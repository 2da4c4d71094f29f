// The IP addresses of this network namespace.
#pragma once

#include <cstddef>
#include <vector>

namespace rdmashim::host {

// As sockaddrs. `family` is AF_INET or AF_INET6; there are none of any other.
std::vector<std::vector<std::byte>> InterfaceAddresses(int family);

}  // namespace rdmashim::host
