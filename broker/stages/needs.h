// The second stage lists what a command needs. This is what all its parts share.
#pragma once

#include <chrono>
#include <memory>

#include "base/mutex.h"
#include "broker/peers/peers.h"
#include "broker/rdma/objects/device_file.h"
#include "broker/rdma/objects/gid_tables.h"
#include "grant/rdma_grant.h"
#include "policy/verdict.h"

namespace rdmashim::broker {

// The granted ports' GIDs and LIDs as they were a moment ago. No verdict rests on these.
struct RecentAddresses {
  Mutex<LockRank::kDeviceCache> mutex;
  policy::Value addresses ABSL_GUARDED_BY(mutex);
  std::optional<std::chrono::steady_clock::time_point> read_at ABSL_GUARDED_BY(mutex);
};

// What that stage may know of the sandbox. It changes none of it.
struct NeedsContext {
  // Whether it is worth finding out what is needed under this key.
  [[nodiscard]] bool MustCollect(policy::Key key) const {
    return collects_all_needs || layers.combined().Restricts(key);
  }
  [[nodiscard]] bool MustCollectPaths() const {
    return collects_all_needs || lists_addresses_or_numbers || has_own_sources;
  }

  [[nodiscard]] NeedsContext With(const std::shared_ptr<const FarEnds>& of_qp) const {
    NeedsContext context = *this;
    if (of_qp) context.far_ends = *of_qp;
    return context;
  }

  // Nothing if there is no file, or the entry is empty.
  [[nodiscard]] std::optional<verbs::Gid> GidByFile(unsigned port, unsigned index) const {
    ib_uverbs_gid_entry entry{};
    if (file == nullptr || file->uverbs().QueryGid(port, index, entry) != 0) return std::nullopt;
    return verbs::Load<verbs::Gid>(verbs::BytesOf(entry.gid));
  }

  // Whether a command could run with these needs. If not, there is no use in finding more.
  [[nodiscard]] bool Passes(const policy::Needs& needs) const {
    return policy::Runs(layers, needs);
  }

  // Adds each group of needs in turn, for as long as the command could run.
  template <typename... Groups>
  void Collect(policy::Needs& needs, Groups... groups) const {
    const auto add = [&](policy::Needs&& more) {
      const bool passes = more.list().empty() ? more.failure() == 0 : Passes(more);
      needs.Append(std::move(more));
      return passes;
    };
    std::ignore = Passes(needs) && (add(groups()) && ...);
  }

  const policy::Layers& layers;
  const policy::RequestRules& rules;
  const grant::RdmaGrant& grant;
  bool collects_all_needs;  // needs are learnt or logged, so they count even where no rule asks for
                            // them
  bool has_changed = false;  // what the sandbox holds may have been allowed by an earlier policy
  Peers* peers = nullptr;
  // A container may send only from the addresses of its own network namespace.
  bool has_own_sources = false;
  GidTables* gid_tables = nullptr;
  std::span<const FarEnd> far_ends{};  // of the QP that is being judged
  // That of the command. It tells of its device's ports for less than /sys does.
  const VerbsFile* file = nullptr;
  bool names_owners = NameOwners(layers);
  bool sets_paths = policy::SetsPaths(layers.combined());
  bool lists_addresses_or_numbers = layers.combined().ListsAddressesOrNumbers();
  std::shared_ptr<RecentAddresses> recent = std::make_shared<RecentAddresses>();
};

// It points into `device`. With `probe`, the command only looks at the device.
inline policy::Need DeviceNeed(const grant::GrantedDevice& device, bool probe = false) {
  return {.key = policy::Key::kDevices,
          .device = device.name,
          .pci_address = device.pci_address,
          .probe = probe,
          .refused_by = device.refused_by};
}

inline policy::Violation HasNoDevice() {
  return {EACCES, "this process was given no such device; ask the scheduler for one"};
}

inline policy::Violation DirectCall() {
  return {EACCES,
          "it was made directly; call libc's ioctl with librdmashim.so preloaded, as `rdmashim "
          "doctor PROGRAM` checks"};
}

}  // namespace rdmashim::broker
