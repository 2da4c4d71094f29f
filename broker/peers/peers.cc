#include "broker/peers/peers.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/status_macros.h"

namespace rdmashim::broker {

using policy::Key;
using StoreKind = tenancy::HoldStore::Kind;

bool NameOwners(const policy::Layers& layers) {
  return std::ranges::any_of(layers.all(), [](const policy::Layer& layer) {
    return std::ranges::any_of(layer.policy[Key::kPeers].entries, policy::NamesOwners);
  });
}

void AddUnanswered(const policy::Layers& layers, policy::Need peer, const absl::Status& why,
                   policy::Needs& needs) {
  if (!layers.Refuses(peer)) return;
  peer.error = absl::IsNotFound(why) ? EACCES : ETIMEDOUT;
  needs.Add(peer);
  needs.Add(policy::Violation{
      peer.error, absl::StrCat("rdma.peers names the peer by its owner, and ", why.message())});
}

Peers::Peers(const std::string& sandbox, Setup setup, EventLoop& loop,
             LocalQps::HasFirmwareQp has_firmware_qp)
    : sandbox_(sandbox),
      setup_(std::move(setup)),
      agent_(sandbox),
      holds_(sandbox, setup_.kind, loop),
      local_qps_({setup_.identity, setup_.kind == StoreKind::kVoluntary ? "" : sandbox},
                 std::move(has_firmware_qp)) {}

bool Peers::Guards(const policy::Layers& layers) const {
  return setup_.kind != StoreKind::kVoluntary || layers.enforced().Restricts(Key::kPeers);
}

bool Peers::HasAgent() const {
  return setup_.has_agent || (setup_.is_pod && Exists(control::kAgentKeyPath));
}

std::string Peers::NamesOf(const tenancy::Creator& creator) const {
  if (creator.identity.owner != setup_.identity.owner) return "";
  // A pod is always of its own job, whichever that is.
  return policy::NamesOf(setup_.identity, setup_.identity, {}) + (setup_.is_pod ? "job\n" : "");
}

std::optional<std::string> Peers::NamesOf(const FarEnd& far) {
  const auto latest = far.sandbox.empty()
                          ? std::nullopt
                          : agent_.NamesOf({far.aim.peer, far.sandbox}, far.asked_at);
  return latest ? latest : far.names;
}

std::optional<tenancy::LocalAddress> Peers::FindLocal(const control::Address& address,
                                                      tenancy::Clock::duration age) {
  const MutexLock lock(mutex_);
  const tenancy::LocalAddress* local = addresses_.Find(address, age);
  return local == nullptr ? std::nullopt : std::optional(*local);
}

bool Peers::IsForeign(const verbs::Gid& address) {
  const MutexLock lock(mutex_);
  return addresses_.IsForeign(address, setup_.node_network);
}

absl::StatusOr<std::string> Peers::AskNames(control::Question::Of of, const control::Aim& aim) {
  if (!HasAgent()) return "";
  ASSIGN_OR_RETURN(AgentLink::Answer answer, agent_.Ask(of, aim));
  return std::move(answer.peer.names);
}

absl::StatusOr<std::string> Peers::AskNamesAt(const control::Address& address) {
  return AskNames(control::Question::Of::kAddress, {.peer = address});
}

absl::StatusOr<std::string> Peers::AskNamesAtPort(const verbs::Endpoint& peer) {
  return AskNames(control::Question::Of::kTcpPort, {.peer = {peer.gid}, .peer_qp = peer.port});
}

std::string Peers::OwnNamesAtPort(const verbs::Endpoint& peer) {
  MutexLock lock(mutex_);
  const bool is_local = peer.IsAny() || addresses_.Network().contains(peer.gid);
  lock.unlock();
  const auto creator = is_local ? tenancy::CreatorOfTcpPort({peer.gid}, peer.port) : std::nullopt;
  return NamesOf(creator.value_or(tenancy::Creator()));
}

void Peers::ReadOwnAddresses() {
  if (!setup_.node_network) return;
  MutexLock lock(mutex_);
  std::vector<control::Address> own = addresses_.OfNetwork();
  lock.unlock();
  agent_.SetAddresses(std::move(own));
}

control::Announcement Peers::Announcement() {
  ReadOwnAddresses();
  return agent_.Announcement();
}

void Peers::AnnounceStart() {
  // A pod whose address stays unconfirmed starts all the same, and is told when it connects.
  if (setup_.is_pod && Exists(control::kAgentClaimsAddresses) && !Announcement().addresses.empty())
    agent_.Announce().IgnoreError();
}

// Others may still have connections to the address's last owner, or take this pod for that one.
absl::Status Peers::ConfirmSource(const control::Address& source) {
  if (!setup_.node_network || agent_.HasConfirmed(source) ||
      !Exists(control::kAgentClaimsAddresses))
    return absl::OkStatus();
  const std::vector<control::Address> own = Announcement().addresses;
  return std::ranges::count(own, source) == 0 ? absl::OkStatus() : agent_.Announce();
}

}  // namespace rdmashim::broker
