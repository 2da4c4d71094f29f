// The sandbox's rdma_cm ids that have connected or accepted, so that they can be disconnected.
//
// On iWARP the kernel connects the QP itself, with no modify_qp. There the id is all that the
// broker knows of a connection, and the flow records come from here.
#pragma once

#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include <map>
#include <memory>
#include <vector>

#include "base/mutex.h"
#include "broker/rdma/objects/device_file.h"
#include "control/connection.h"

namespace rdmashim::broker {

struct ConnectedId {
  [[nodiscard]] control::Connection Describe() const;

  std::weak_ptr<CmFile> file;
  std::shared_ptr<const Owner> owner;
  absl::Time since;
  rdma_ucm_query_addr_resp addresses;
  std::string device;
  bool iwarp;
  uint32_t qp;
};

// Thread-safe. The id must be locked while its entry changes.
class ConnectedIds {
 public:
  void Add(uint32_t id, ConnectedId connected);
  void Move(uint32_t id, const std::shared_ptr<CmFile>& file);
  // `reason` is for the flow record.
  void Remove(uint32_t id, const char* reason);

  // Returns the id's file, which may be null; nothing if `id` no longer means the listed
  // connection.
  std::optional<std::shared_ptr<CmFile>> FileOf(uint32_t id, const ConnectedId& listed);

  // Forgets the ids that have gone with their files.
  void Prune();
  std::vector<std::pair<uint32_t, ConnectedId>> All();

  // Records the end of each connection. With `forget`, the entries are removed too.
  void RecordEnds(bool forget);

 private:
  void PruneLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex<LockRank::kConnectedIds> mutex_;
  std::map<uint32_t, ConnectedId> ids_ ABSL_GUARDED_BY(mutex_);
  size_t prune_at_ ABSL_GUARDED_BY(mutex_) = 64;
};

}  // namespace rdmashim::broker
