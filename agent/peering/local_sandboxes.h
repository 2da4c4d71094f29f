// This node's imposed sandboxes: whose each is, what its rules ask for, and what it has been told.
#pragma once

#include <map>
#include <memory>

#include "agent/peering/messages.h"

namespace rdmashim::agent {

struct LocalSandbox {  // NOLINT(bugprone-exception-escape): moving a Json does not throw
  using PeerKey = std::pair<control::Address, std::string>;  // and a sandbox there

  [[nodiscard]] std::string NamesOf(const policy::Identity& far) const {
    return resident ? policy::NamesOf(far, resident->identity, announcement.entries) : "";
  }

  control::Entry entry;
  control::Announcement announcement{};
  std::optional<Resident> resident{};  // once its engine has said
  std::map<PeerKey, control::Peer> peers{};
  std::map<control::Address, std::string> endpoints{};  // of the shared addresses that it has used
  bool has_ended = false;

  // For LocalSandboxes alone.
  bool has_announced = false;
  bool is_busy = false;  // its broker or the directory is being asked
  bool is_admitted = false;
  std::vector<Done<std::shared_ptr<LocalSandbox>>> waiting{};
  std::vector<control::Peer> unsent{};
  std::optional<absl::Time> sending_since{};
};
using Local = std::shared_ptr<LocalSandbox>;

// For the loop's thread only.
class LocalSandboxes {
 public:
  struct Hooks {
    std::function<void()> changed;                // the census would differ
    std::function<void(const Local&)> described;  // it has an identity or entries that are new
    std::function<void(const Local&)> ended;
    std::function<void(const Local&, const control::Peer&)> peer_ended;  // or is no longer named
  };

  LocalSandboxes(Loop& loop, Directory& directory, uint64_t incarnation, Hooks hooks)
      : loop_(loop), directory_(directory), incarnation_(incarnation), hooks_(std::move(hooks)) {}

  // Reads the registry, and tries again what has failed.
  void Sync();

  [[nodiscard]] const std::map<std::string, Local>& all() const { return sandboxes_; }
  // Null if there is none.
  [[nodiscard]] Local Find(const std::string& sandbox) const;

  // Once it has a resident. It may call back at once.
  void WhenKnown(const std::string& sandbox, const Done<Local>& done);
  // Once the directory has taken that.
  void Announce(control::Announcement announcement, const Done<Local>& done);
  void SetResident(const Resident& resident);

  // Tells its broker, unless that is nothing new. A peer that no entry names is told only as the
  // end of one that was named.
  void SetPeer(const Local& local, control::Peer peer);
  // Whether each broker has taken all but the last moment's.
  [[nodiscard]] bool AreUpToDate() const;

 private:
  void Advance(const Local& local);
  void Admit(const Local& local);
  void Finish(const Local& local, const absl::Status& status);
  void ForgetEarlierAgentsOnce();
  void Send(const Local& local);

  Loop& loop_;
  Directory& directory_;
  const uint64_t incarnation_;
  const Hooks hooks_;
  std::map<std::string, Local> sandboxes_;
  bool has_forgotten_ = false;
};

}  // namespace rdmashim::agent
