// Who is at the other end of a sandbox's connections, and whether it may have that end to itself.
// docs/architecture.md, under that heading, has the reasoning.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "broker/peers/advances.h"
#include "broker/peers/agent_link.h"
#include "broker/peers/holds.h"
#include "broker/peers/local_qps.h"
#include "policy/verdict.h"

namespace rdmashim::broker {

// Where one of a connected QP's paths leads.
struct FarEnd {
  verbs::Path path{};
  std::optional<verbs::Gid> source_gid{};
  control::Aim aim{};
  // As policy::NamesOf gives them. None if nobody has asked, as the address was enough.
  std::optional<std::string> names{};
  std::string sandbox{};  // the far QP's, if the agent has named it
  uint64_t asked_at = 0;  // see AgentLink::AtAddress::updates
  Holds::Hold hold{};
  Holds::Hold reverse_hold{};  // keeps this node's other owners from the QP itself
};
using FarEnds = std::vector<FarEnd>;

// Thread-safe. It must last until the broker exits.
class Peers {
 public:
  struct Setup {
    policy::Identity identity{};
    tenancy::HoldStore::Kind kind = tenancy::HoldStore::Kind::kVoluntary;
    bool has_agent = false;  // for a Slurm job, which goes by the hosts file without one
    bool is_pod = false;
    // For a confined pod with a network namespace of its own: the addresses that the node's had at
    // its start.
    std::optional<std::set<verbs::Gid>> node_network{};
  };

  // The QPs of one context.
  class Siblings {
   public:
    // For each connect that is declared. Gives tickets to the QPs that are due to be declared with
    // it, and returns those.
    virtual Advances::Tickets Advance(Advances& advances, uint32_t handle,
                                      const control::Aim& aim) = 0;

   protected:
    ~Siblings() = default;
  };
  // Of a QP that a command is connecting.
  struct InContext {
    Siblings* siblings = nullptr;
    uint32_t handle = 0;
    const Advances::Ticket* ticket = nullptr;
  };

  // One path of a QP that is about to carry packets, or does.
  struct Connecting {
    const policy::Layers& layers;
    policy::LayerSet judging;
    const host::RdmaDevice& device;
    verbs::Path path;
    std::optional<verbs::Gid> source{};  // the GID that it names, if that has just been read
    uint32_t peer_qp;
    std::optional<uint32_t> number;  // the QP's own, on the shim's word unless `firmware_has_said`
    bool firmware_has_said;
    pid_t unlisted_program;  // see tenancy::Holder
    bool only_looks;         // it takes no hold, and declares nothing
    bool marks_self;         // for a log, even if no rule asks
    // See NeedsContext for these.
    bool has_own_sources;
    bool names_owners;
    InContext in_context;
  };

  Peers(const std::string& sandbox, Setup setup, EventLoop& loop,
        LocalQps::HasFirmwareQp has_firmware_qp);

  [[nodiscard]] bool HasAgent() const;
  // Whether a connect under these layers takes a hold.
  [[nodiscard]] bool Guards(const policy::Layers& layers) const;

  // Finds out as much as the layers ask, and takes the holds. What stands in the way is added to
  // `needs`, except that the caller must put the far end to rdma.peers itself.
  FarEnd Connect(const Connecting& connecting, policy::Needs& needs);

  // FarEnd::names, as the agent may have changed them since.
  std::optional<std::string> NamesOf(const FarEnd& far);

  // The names by which the sandbox knows itself.
  [[nodiscard]] std::string OwnNames() const { return NamesOf({setup_.identity}); }
  // Those of all who are at an address, for a command that names no QP.
  std::string KnownNamesAt(const control::Address& address) { return agent_.NamesAt(address); }
  absl::StatusOr<std::string> AskNamesAt(const control::Address& address);
  // Those of whoever has a TCP port over iWARP. The first finds only the same owner, on this node.
  std::string OwnNamesAtPort(const verbs::Endpoint& peer);
  absl::StatusOr<std::string> AskNamesAtPort(const verbs::Endpoint& peer);

  // Whether it is another network namespace's, where the sandbox has others to use.
  bool IsForeign(const verbs::Gid& address);

  // Says what the sandbox's rules ask for, and which addresses are its own.
  control::Announcement Announcement();
  // For a pod's container that is about to start. It waits until the pod's addresses are its own.
  void AnnounceStart();

  AgentLink& agent() { return agent_; }
  Holds& holds() { return holds_; }
  LocalQps& local_qps() { return local_qps_; }

 private:
  class Connector;

  [[nodiscard]] std::string NamesOf(const tenancy::Creator& creator) const;
  std::optional<tenancy::LocalAddress> FindLocal(const control::Address& address,
                                                 tenancy::Clock::duration age);
  // Empty without an agent.
  absl::StatusOr<std::string> AskNames(control::Question::Of of, const control::Aim& aim);
  void ReadOwnAddresses();
  absl::Status ConfirmSource(const control::Address& source);

  const std::string sandbox_;
  const Setup setup_;
  AgentLink agent_;
  Advances advances_{agent_};
  Holds holds_;
  LocalQps local_qps_;

  Mutex<LockRank::kPeers> mutex_;
  tenancy::Addresses addresses_ ABSL_GUARDED_BY(mutex_);
};

// Whether any layer's rdma.peers has an entry for which policy::NamesOwners holds.
bool NameOwners(const policy::Layers& layers);

// Adds the refusal of a peer whose owner could not be found out, unless the layers allow it anyway.
void AddUnanswered(const policy::Layers& layers, policy::Need peer, const absl::Status& why,
                   policy::Needs& needs);

}  // namespace rdmashim::broker
