// [rdma.set] for rdma_cm. Its QPs get their paths by modify_qp like any others, so this is about
// the id: its own messages, the class that it asks the peer to use, and what it proposes.
#pragma once

#include "broker/rdma/cm_needs.h"
#include "broker/rdma/objects/cm_channel.h"
#include "broker/rdma/set_paths.h"

namespace rdmashim::broker {

// For one command.
class CmPaths {
 public:
  CmPaths(const NeedsContext& context, const CmFacts& facts, Session& session)
      : context_(context), facts_(facts), session_(session) {}

  // Whether the next two could change the request. Most of a connection's commands are queries.
  static bool Concerns(const verbs::Request& request);

  // For an address that is resolved with no source: the chosen GID from which it is reached, as a
  // sockaddr. Empty if the request is of another kind, or there is none.
  [[nodiscard]] std::vector<std::byte> SourceFor(const verbs::Request& request) const;

  // Before the needs. Returns the type of service that the id is to be given first, if any.
  std::optional<uint8_t> EditRequest(DecodedRequest& decoded);

  void EditProposal(std::span<std::byte> response);
  // Both steps, for the proposal of a path that the program has yet to ask for. Returns false if it
  // must ask: to hear of a failure or an edit, or as the host's index may change meanwhile.
  bool EditProposalAhead(uint32_t id, std::span<std::byte> response);
  void EditEvent(std::span<std::byte> response, bool is_of_datagram_id) const;

  [[nodiscard]] PathEdits& edits() { return edits_; }

 private:
  void EditOption(DecodedRequest& decoded);
  uint8_t TypeOfService(uint8_t asked);
  [[nodiscard]] grant::GrantedDevice LastKnownDevice(const CmAddresses& id) const;
  void CheckSource(const CmAddresses& id, const host::RdmaDevice& device);

  const NeedsContext& context_;
  const CmFacts& facts_;
  Session& session_;
  PathEdits edits_{context_};
  std::optional<GidTable> table_;  // of the id's port
};

}  // namespace rdmashim::broker
