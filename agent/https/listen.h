#pragma once

#include "absl/status/status.h"

namespace httplib {
class Server;
}  // namespace httplib

namespace rdmashim::agent {

// Serves on each of the pod's addresses. It returns why it cannot, or does so no longer.
absl::Status ListenEverywhere(httplib::Server& server, int port);

}  // namespace rdmashim::agent
