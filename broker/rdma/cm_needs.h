// The needs of rdma_cm commands and events. One node serves every device, and the kernel picks the
// device and the source address, so the broker asks it about an id before each use.
#pragma once

#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>

#include "broker/stages/needs.h"
#include "verbs/request.h"

namespace rdmashim::broker {

// An id's device and addresses. The port is 0 while it has no device.
using CmAddresses = rdma_ucm_query_addr_resp;

// What a request's bytes do not say. Asking changes nothing that the program can see.
class CmFacts {
 public:
  virtual ~CmFacts() = default;
  virtual Result Query(uint32_t id, CmAddresses& addresses) const = 0;
  // What Query would say of a new id that was bound to this address.
  virtual Result TryBind(verbs::Bytes sockaddr, CmAddresses& addresses) const = 0;
  [[nodiscard]] virtual bool HasTypeOfService(uint32_t id) const = 0;
  // Whether a process of this sandbox made the QP with this number on the id's port.
  [[nodiscard]] virtual bool OwnsQp(const CmAddresses& id, uint32_t qp_number) const = 0;
  // Whether the broker may bind a port below 1024, and the caller may not.
  [[nodiscard]] virtual bool OnlyBrokerMayBindLowPorts() const = 0;
  [[nodiscard]] virtual bool CallerSharesNetwork() const = 0;
  // The sockaddrs of the host's interfaces.
  [[nodiscard]] virtual std::vector<std::vector<std::byte>> LocalAddresses(int family) const = 0;

  // The device of an id that has one. Finding it reads /sys, so that is done once for a command.
  [[nodiscard]] grant::GrantedDevice DeviceOf(const NeedsContext& context,
                                              const CmAddresses& id) const;

 private:
  mutable std::optional<std::pair<uint32_t, grant::GrantedDevice>> device_;  // with its index
};

// Whether ids' devices and addresses could matter in this sandbox.
bool WatchesCmIds(const NeedsContext& context);
// Whether they could for this request.
bool WatchesCmId(const NeedsContext& context, const verbs::Request& request);

rdma_ucm_set_option OptionOf(const verbs::Request& request);
bool SetsTypeOfService(const verbs::Request& request);

// The needs of a request, and of the id that it names. If ids are watched, the caller must keep
// that id locked until the request has run.
policy::Needs CmNeeds(const NeedsContext& context, const CmFacts& facts,
                      const verbs::Request& request);

// For a loopback destination the kernel picks the host's first device, which may be hidden. This is
// the source address that makes it pick a granted one; empty if the request is of another kind.
std::vector<std::byte> SourceForLoopback(const NeedsContext& context, const CmFacts& facts,
                                         const verbs::Request& request);

// On iWARP no QP is named, so the peer's owner is that of its TCP port.
policy::Needs TcpPeerNeeds(const NeedsContext& context, const CmAddresses& id);

// The needs of an id as it stands: its device, addresses and partition.
policy::Needs CmIdNeeds(const NeedsContext& context, const CmFacts& facts, const CmAddresses& id);

// Whether the program's own QUERY of this id would run.
bool MayQuery(const NeedsContext& context, const CmFacts& facts, uint32_t number);

}  // namespace rdmashim::broker
