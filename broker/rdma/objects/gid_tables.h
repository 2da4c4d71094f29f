// Each RoCE port's GID table, as a sandbox sees it under rdma.set.gid.
#pragma once

#include <functional>
#include <map>

#include "base/mutex.h"
#include "host/route.h"
#include "policy/path_settings.h"
#include "tenancy/addresses.h"
#include "tenancy/gid_choice.h"

namespace rdmashim::broker {

struct GidTable {
  // Whether a query of this index finds the chosen GID.
  [[nodiscard]] bool Shows(unsigned index) const {
    return chosen.ok() &&
           (keeps_host_indexes ? index == chosen->index : index < policy::kSetGidIndexes);
  }
  // Whether a command may name it so. The host's index is what a process has from before an
  // `apply`.
  [[nodiscard]] bool Takes(unsigned index) const {
    return Shows(index) || (chosen.ok() && index == chosen->index);
  }
  // For an answer that names the chosen GID by the host's index.
  [[nodiscard]] uint8_t ShownIndex() const {
    return static_cast<uint8_t>(Shows(chosen->index) ? chosen->index : 0);
  }

  absl::StatusOr<tenancy::ChosenGid> chosen;
  bool keeps_host_indexes = false;  // see policy::KeepsHostIndexes
};

// Remembers each choice, as making one reads the whole of the host's table. Thread-safe.
class GidTables {
 public:
  struct Asker {
    const policy::Layers& layers;
    tenancy::GidChooser chooser;
    // Whether the host still has the GID at that index.
    absl::FunctionRef<bool(const tenancy::ChosenGid&)> is_current;
    // For a query, of which a scan makes thousands: it may be told that none fitted a moment ago.
    bool only_looks = false;
  };

  // It calls `has_chosen` after each choice, which may outdate what rests on the one before.
  explicit GidTables(std::function<void()> has_chosen) : has_chosen_(std::move(has_chosen)) {}

  // Nothing if the port is not RoCE's.
  std::optional<GidTable> Of(const host::RdmaDevice& device, unsigned port, const Asker& asker);

  // Where an answer names no device: whether some port of this number has the chosen GID at that
  // index of the host's, and all such show it at another.
  bool HasMoved(const policy::Layers& layers, unsigned port, unsigned host_index);

  host::Route RouteTo(const verbs::Gid& peer);

 private:
  struct Choice {
    absl::StatusOr<tenancy::ChosenGid> chosen;
    verbs::Gid last{};  // that was ever chosen
    tenancy::Clock::time_point made{};
  };
  struct KnownPort {
    bool is_roce = false;
    const verbs::Vendor* vendor = nullptr;                    // null if it could not be found
    std::map<std::vector<std::string>, Choice> by_setting{};  // as members' settings may differ
  };

  static bool KeepsHostIndexes(const policy::Layers& layers, const KnownPort& port) {
    return port.vendor == nullptr || policy::KeepsHostIndexes(layers, *port.vendor);
  }

  const std::function<void()> has_chosen_;
  Mutex<LockRank::kDeviceCache> mutex_;
  // By the device's inode and the port's number.
  std::map<std::pair<uint64_t, unsigned>, KnownPort> ports_ ABSL_GUARDED_BY(mutex_);
  UniqueFd routes_ ABSL_GUARDED_BY(mutex_);  // making a socket costs more than the look-up
};

}  // namespace rdmashim::broker
