// Bounds the commands that are under way, so that no tenant can exhaust an agent or keep an
// operator waiting.
#pragma once

#include <sys/types.h>

#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "absl/status/statusor.h"

namespace rdmashim::agent {

// Empty for one who may see every sandbox.
std::string TenantOf(uid_t user, const std::string& space);

// Thread-safe.
class Turns {
 public:
  // The turn lasts as long as any copy of this.
  using Turn = std::shared_ptr<void>;

  // Of all tenants together, and again of those who may see every sandbox.
  static constexpr size_t kMostAtOnce = 16;

  explicit Turns(size_t of_one_tenant) : of_one_tenant_(of_one_tenant) {}

  // A change needs none.
  absl::StatusOr<Turn> Take(const std::string& tenant);

 private:
  const size_t of_one_tenant_;
  std::mutex mutex_;
  std::multiset<std::string> holders_;
};

}  // namespace rdmashim::agent
