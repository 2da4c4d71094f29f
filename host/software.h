// What is installed on this machine.
#pragma once

#include <string>

namespace rdmashim::host {

bool KernelIsAtLeast(unsigned major_version, unsigned minor_version);

// Whether libibverbs has a provider for this kernel driver, such as "mlx5".
bool HasProvider(const std::string& driver);

// Whether this process runs in a container of Docker, Podman or Kubernetes.
bool IsInContainer();

}  // namespace rdmashim::host
