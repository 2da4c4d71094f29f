#include "agent/relay/turns.h"

#include "absl/strings/str_cat.h"

namespace rdmashim::agent {

std::string TenantOf(uid_t user, const std::string& space) {
  if (user != 0) return absl::StrCat("user ", user);
  return space.empty() ? "" : "the namespace " + space;
}

absl::StatusOr<Turns::Turn> Turns::Take(const std::string& tenant) {
  const std::lock_guard lock(mutex_);
  const size_t of_operators = holders_.count("");
  if (!tenant.empty() && holders_.count(tenant) >= of_one_tenant_) {
    return absl::ResourceExhaustedError(absl::StrCat(
        tenant, " has ", of_one_tenant_, " commands under way already; let one of them end"));
  }
  if ((tenant.empty() ? of_operators : holders_.size() - of_operators) >= kMostAtOnce) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the agent has ", kMostAtOnce, " commands under way already; ask again"));
  }
  return Turn(this, [this, held = holders_.insert(tenant)](void* /*turns*/) {
    const std::lock_guard again(mutex_);
    holders_.erase(held);
  });
}

}  // namespace rdmashim::agent
