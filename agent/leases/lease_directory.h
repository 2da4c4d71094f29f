// Who is where under Kubernetes. docs/kubernetes.md, under "Peers by identity", has the design.
#pragma once

#include <memory>

#include "agent/core/directory.h"
#include "agent/leases/async_api.h"

namespace rdmashim::agent {

// For each sandbox.
inline constexpr size_t kMostPodAddresses = 256;
inline constexpr size_t kMostFollowedSets = 64;

class LeaseDirectory : public Directory {
 public:
  struct Settings {
    std::string node;
    std::string endpoint;  // of its agent
    std::string space;     // where the Leases are
  };

  // The two must outlive it.
  static std::unique_ptr<LeaseDirectory> Make(Loop& loop, AsyncApi& api, Settings settings);

  // Whether one of the site's files names peers by their owners. While none does, and no sandbox's
  // entries either, nothing is read, watched or published.
  virtual void SetNeeded(bool is_needed) = 0;
};

}  // namespace rdmashim::agent
