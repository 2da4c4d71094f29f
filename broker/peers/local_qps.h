// Whose a QP of this node is. The answer is the kernel's or the firmware's, and never the shim's.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "absl/container/flat_hash_set.h"
#include "base/mutex.h"
#include "tenancy/addresses.h"
#include "tenancy/owners.h"

namespace rdmashim::broker {

// Thread-safe.
class LocalQps {
 public:
  struct Place {
    uint32_t device;  // its index
    uint32_t port;
    uint32_t number;
  };
  // Whether DEVX has made that QP for this sandbox.
  using HasFirmwareQp = std::function<bool(uint32_t device, uint32_t number)>;

  LocalQps(tenancy::Creator own, HasFirmwareQp has_firmware_qp)
      : own_(std::move(own)), has_firmware_qp_(std::move(has_firmware_qp)) {}

  // None if the device has gone.
  std::optional<uint32_t> IndexOf(const host::RdmaDevice& device);

  // While the thread that has made a context still waits, as the kernel forgets one that exits.
  void NoteContexts(const host::RdmaDevice& device, pid_t thread);

  // Listing a device's QPs is slow, and finds one that has had no port yet.
  enum class Search : uint8_t { kByPort, kAllQps };
  // Whether it is this sandbox's or, if that is voluntary, its user's.
  bool IsOwn(Place qp, Search search);
  // Those for which IsOwn holds by port, in fewer system calls.
  absl::flat_hash_set<uint32_t> OwnAmong(uint32_t device, uint32_t port,
                                         std::span<const uint32_t> numbers);
  // Nothing if there is no such QP, or if only its own broker could tell.
  std::optional<tenancy::Creator> CreatorOf(Place qp, Search search);

 private:
  using Id = std::pair<uint32_t, uint32_t>;  // a device's index, and the id of one of its objects

  [[nodiscard]] bool IsOwn(const std::optional<tenancy::Creator>& creator) const;
  void FindByPort(uint32_t device, uint32_t port, std::span<const uint32_t> numbers,
                  std::span<std::optional<tenancy::TrackedQp>> found);
  std::optional<tenancy::TrackedQp> FindInList(Place qp) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<tenancy::Creator> CreatorOf(uint32_t device, const tenancy::TrackedQp& qp)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const tenancy::Creator own_;
  const HasFirmwareQp has_firmware_qp_;

  Mutex<LockRank::kPeers> mutex_;
  tenancy::Restrack restrack_ ABSL_GUARDED_BY(mutex_);
  std::vector<tenancy::Restrack> idle_sockets_ ABSL_GUARDED_BY(mutex_);  // of FindByPort
  std::map<uint64_t, uint32_t> indexes_ ABSL_GUARDED_BY(mutex_);         // by RdmaDevice::inode
  std::set<Id> contexts_ ABSL_GUARDED_BY(mutex_);
  std::map<Id, tenancy::Creator> pds_ ABSL_GUARDED_BY(mutex_);
  std::map<Id, tenancy::TrackedQp> listed_ ABSL_GUARDED_BY(mutex_);
  tenancy::Clock::time_point listed_at_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmashim::broker
