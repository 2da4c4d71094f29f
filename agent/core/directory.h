// What the engine, Slurm or Kubernetes, knows of who is where. The agent keeps no store of its own.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "agent/core/loop.h"
#include "control/peers.h"
#include "control/registry.h"
#include "policy/identity.h"

namespace rdmashim::agent {

// An owner's address passes to another no sooner than this after it was withdrawn. A broker
// believes its agent for no longer without hearing from it.
inline constexpr absl::Duration kHandOverTime = absl::Seconds(3);

// A sandbox on some node.
struct Resident {
  bool operator==(const Resident&) const = default;

  std::string sandbox{};
  policy::Identity identity{};
  bool has_whole_node = false;  // Slurm has allocated the node to it alone

  RDMASHIM_FIELDS(sandbox, identity, has_whole_node)
};

struct ClusterNode {
  std::string name;
  std::string endpoint;  // of its agent
};

// For the loop's thread only. No callback runs before the call that it was given to has returned.
class Directory {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    // One of this node's sandboxes has other labels now.
    virtual void IdentityChanged(const Resident& local) = 0;
    // An address that is one pod's alone has appeared, or its pod's identity has changed, or with
    // no `pod` it has been withdrawn. `local` is a sandbox whose entries may name that pod.
    virtual void AddressChanged(const std::string& local, const control::Address& address,
                                const std::optional<Resident>& pod) = 0;
  };

  // One of the two is filled, or neither if no sandbox can be there that `local` could name.
  struct Location {
    std::optional<Resident> pod{};     // that has the address to itself
    std::vector<ClusterNode> nodes{};  // one of which may have it; their agents say which
  };

  virtual ~Directory() = default;

  virtual void Start(Listener& listener) = 0;

  // Whether AddressChanged is known to be up to date.
  [[nodiscard]] virtual bool IsCurrent() const = 0;

  // The addresses that the sandboxes of this node share. It is called again when they change.
  virtual void SetNodeAddresses(const std::vector<control::Address>& addresses) = 0;

  // Says whose a sandbox of this node is, begins to follow the pods that its entries may name, and
  // publishes its addresses. It is called again when the announcement changes, after a failure, and
  // by an agent that has restarted. `done` waits until each address has been handed over, and fails
  // with AlreadyExists if a live pod has an earlier claim to one. `announcement.peers` that have
  // gone meanwhile need no AddressChanged, as the caller locates each.
  virtual void Admit(const control::Entry& entry, const control::Announcement& announcement,
                     Done<Resident> done) = 0;
  // The sandbox has ended, so its addresses are withdrawn.
  virtual void Forget(const std::string& sandbox) = 0;
  // Comes once, after the first Admit of each sandbox that was there when the agent started. Those
  // that an earlier agent has published, and that are not among `live`, have ended since.
  virtual void ForgetAllBut(const std::vector<std::string>& live) = 0;

  // For an admitted sandbox. With `afresh`, no cache may answer: it is one consistent read, which
  // simultaneous misses share, and of which a sandbox can cause only so many a second.
  virtual void Locate(const std::string& local, const control::Address& address, bool afresh,
                      Done<Location> done) = 0;
};

}  // namespace rdmashim::agent
