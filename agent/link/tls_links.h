// The agent's Links, over TCP and TLS.
#pragma once

#include <memory>

#include "agent/core/links.h"
#include "agent/link/endpoint.h"
#include "agent/link/io_loop.h"
#include "agent/link/keys.h"
#include "agent/link/link_limits.h"

namespace rdmashim::agent {

// Each service has its own link to an endpoint, so that no declaration waits behind a listing.
// A call past a bound of LinkLimits gets ResourceExhausted, and one that is too large OutOfRange.
class TlsLinks : public Links {
 public:
  // The loop must outlive it. The calls that are waiting when it is destroyed get no answer.
  static absl::StatusOr<std::unique_ptr<TlsLinks>> Listen(IoLoop& loop, const Endpoint& endpoint,
                                                          SiteKeys keys, LinkLimits limits = {});

  // Closes the links that were made with a key that is not among these.
  virtual void SetKeys(SiteKeys keys) = 0;

  [[nodiscard]] virtual LinkCounts counts() const = 0;
};

}  // namespace rdmashim::agent
