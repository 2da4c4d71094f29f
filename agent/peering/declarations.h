// The far node's part in a connect: it says whose a QP is, and keeps its other owners from the QP
// that has been declared.
#pragma once

#include <map>
#include <set>
#include <span>

#include "agent/peering/local_sandboxes.h"
#include "agent/peering/peering.h"
#include "tenancy/addresses.h"
#include "tenancy/hold_store.h"

namespace rdmashim::agent {

// For the loop's thread only.
class Declarations {
 public:
  // The caller reads `addresses` again when they change.
  // `reserved` is called for a peer that the sandbox may now connect to unasked.
  Declarations(Loop& loop, LocalSandboxes& sandboxes, tenancy::Addresses& addresses,
               Peering::Counts& counts,
               std::function<void(const Local&, const control::Peer&)> reserved)
      : loop_(loop),
        sandboxes_(sandboxes),
        addresses_(addresses),
        counts_(counts),
        reserved_(std::move(reserved)) {}

  // For an address that this node's sandboxes share. It may call back at once.
  // `own` are the questions that this node's sandboxes have out to the declarer's address.
  void Answer(Declaration declaration, std::span<const control::Question* const> own,
              std::function<void(FarOwners)> done);

  // Removes that peer's advances.
  void PeerEnded(const Local& local, const control::Peer& peer);
  // Removes its reservations, and those that an earlier agent has left.
  void SandboxEnded(const std::string& sandbox);

 private:
  struct Batch;
  // One connect of a declaration.
  struct Case {
    std::shared_ptr<Batch> batch;
    size_t index;
    bool is_held = false;          // by the QP's broker, which has declared at the same moment
    std::optional<uint32_t> pd{};  // of the QP, if the kernel has found that by its port
  };

  struct Reservation {
    uint32_t device;
    uint32_t port;
    uint32_t qp;
    std::optional<uint32_t> pd;
    int64_t advance_id = 0;  // until another QP of that number is declared
  };
  struct Reservations {
    std::map<control::Aim, Reservation> made;
    std::set<control::Aim> dropping;  // their broker has been asked to
    size_t prune_at = 0;
  };

  bool FindPort(Batch& batch, tenancy::Clock::duration age);
  void FindSandbox(Case one, const std::optional<tenancy::TrackedQp>& qp);
  void AskBrokers(const Case& one);
  void Offload(const Case& one, std::function<std::string()> find_sandbox);
  void Conclude(const Case& one, const std::string& sandbox);
  void Reserve(const Case& one, uint32_t owner, int evictions);
  std::vector<uint32_t> ReserveAdvances(const Case& one, uint32_t owner);
  void Finish(const Case& one, control::Finding finding);
  void Withdraw(const Batch& batch);
  void Prune(const Local& local, Reservations& reservations);
  void Drop(const Local& local, std::vector<control::Aim> aims);
  tenancy::HoldStore& StoreOf(const Local& local) {
    return local->entry.owner.contains("job") ? of_jobs_ : of_pods_;
  }

  Loop& loop_;
  LocalSandboxes& sandboxes_;
  tenancy::Addresses& addresses_;
  Peering::Counts& counts_;
  const std::function<void(const Local&, const control::Peer&)> reserved_;

  tenancy::Restrack restrack_;
  std::map<std::pair<uint32_t, uint32_t>, std::string> sandboxes_by_pd_;  // empty for none
  tenancy::HoldStore of_pods_{tenancy::HoldStore::Kind::kImposed};
  tenancy::HoldStore of_jobs_{tenancy::HoldStore::Kind::kImposedAlone};
  std::map<std::string, Reservations> reservations_;
};

}  // namespace rdmashim::agent
