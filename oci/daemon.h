// The broker of a container, or of all the containers of a pod. It runs on the host.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "audit/destination.h"
#include "broker/state/configure.h"
#include "oci/container.h"

namespace rdmashim::oci {

struct DaemonSettings {
  policy::PolicyFiles policy;
  broker::Options options;  // `shared` if the first container is a pod's pause container
  uint64_t capabilities;    // those of broker::kCommandCapabilities that a caller may have
  std::string installed_shim;
  std::optional<audit::Destination> log;
};

[[noreturn]] void RunContainerDaemon(Container container, DaemonSettings settings);

}  // namespace rdmashim::oci
