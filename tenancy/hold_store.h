// Which owner holds each aim on this node. A hold is a symbolic link that is named after its aim,
// and whose text names its holder. So making one is an atomic claim, needs no daemon, and outlasts
// its broker. Only its holder changes or removes it, unless that has died.
//
// The imposed sandboxes share one folder that only root can write. Each user has one in /dev/shm
// for their voluntary sandboxes. A claim is written first, and the other folders are read then, so
// of two rivals at least one sees the other.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/unique_fd.h"
#include "control/peers.h"

namespace rdmashim::tenancy {

inline constexpr const char* kImposedHolds = "/run/rdmashim/holds";

// For so long, a reservation can spare a connect its declaration.
inline constexpr int64_t kReservationIsNewsNs = 10'000'000'000;

struct Holder {
  static constexpr uint32_t kAnyQp = 0;  // the peer has declared its QP in advance

  static std::optional<Holder> Decode(std::string_view text);
  [[nodiscard]] std::string Encode() const;

  std::string sandbox{};
  pid_t broker = 0;   // 0 if the agent has reserved the hold for the sandbox
  pid_t program = 0;  // only for a QP that the kernel does not list

  // Of a reservation: the sandbox's QP that the peer has declared for, when, and whose the peer is.
  // If there are `names`, that QP may connect with no declaration of its own.
  uint32_t qp = kAnyQp;
  int64_t second = 0;  // by CLOCK_BOOTTIME
  std::string peer_sandbox{};
  std::string names{};
};

int64_t BootNanoseconds();

// Not thread-safe.
class HoldStore {
 public:
  // No user of a Slurm node can open a device outside a job, so none has a hold to be heeded.
  enum class Kind : uint8_t { kVoluntary, kImposed, kImposedAlone };

  struct Claimed {
    enum class Outcome : uint8_t { kMade, kOwnAlready, kRival };

    Outcome outcome;
    Holder holder{};  // unless it was made
    bool is_imposed = false;
  };

  explicit HoldStore(Kind kind) : kind_(kind) {}

  absl::StatusOr<Claimed> Claim(const control::Aim& aim, const Holder& claimant);
  // As Claim, if the agent has reserved the aim for that sandbox. Otherwise it does nothing.
  std::optional<Claimed> ClaimReserved(const control::Aim& aim, const std::string& sandbox);
  // In this store's own folder.
  std::optional<Holder> Read(const control::Aim& aim);
  // These two are for the holder.
  void Release(const control::Aim& aim);
  absl::Status Replace(const control::Aim& aim, const Holder& successor);

  // Has the rival's broker end its QP. The caller then claims again. It may block for seconds, and
  // touches no store.
  static absl::Status Evict(const control::Aim& aim, const Claimed& rival, const Holder& claimant,
                            Kind kind);

  // Removes the holds whose QPs have gone with their brokers, and the folder if it is then empty.
  void Tidy();
  void RemoveFolderIfEmpty();

 private:
  absl::Status OpenFolder();
  void ListOtherFolders();
  Claimed HeedOtherFolders(const control::Aim& aim, const std::string& name, Claimed claimed);
  absl::Status RemoveIfStill(const std::string& name, const Holder& holder);

  const Kind kind_;
  std::string path_;
  UniqueFd folder_;
  std::vector<UniqueFd> users_folders_;
  timespec listed_change_{};  // of /dev/shm
  bool is_listing_settled_ = false;
};

// HoldStore::Tidy, if any imposed sandbox has had a hold.
void TidyImposedHolds();
// control::ForgetEnded, and the holds of those sandboxes.
void ForgetEnded();

}  // namespace rdmashim::tenancy
