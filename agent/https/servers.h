// The admission webhooks' server. It returns only if it cannot serve.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace rdmashim::agent {

// POST /review and GET /ready, over TLS. `folder` has tls.crt and tls.key.
absl::Status ServeAdmission(int port, const std::string& folder);

}  // namespace rdmashim::agent
