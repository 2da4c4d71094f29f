// The layer that keeps a sandbox from the peers that `rdmashim cut` named.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "policy/policy_file.h"

namespace rdmashim::policy {

// Each entry is an address, a prefix, "lid:" or "host:", as in rdma.peers. No entry at all stands
// for every peer.
absl::StatusOr<Value> ParseCutPeers(const std::vector<std::string>& entries);

// The next generation, in which these peers are cut too. It reads no file, so that a broken one
// cannot stand in the way. All that could reach a peer unseen is refused as well.
PolicyFiles WithCut(PolicyFiles files, const Value& peers, const std::string& reason);
// The next generation, in which these peers are not cut.
PolicyFiles WithoutCut(PolicyFiles files, const Value& peers);

RangeSet<verbs::Gid> AllBut(const RangeSet<verbs::Gid>& addresses);

inline bool IsCut(const Layers& layers) { return layers.all()[0].kind == Layer::Kind::kCut; }

// That of the latest cut which the need meets; empty if none gave one.
std::string ReasonOfCut(const Layer& cut, const Need& need);

}  // namespace rdmashim::policy
