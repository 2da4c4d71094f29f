#include "broker/peers/agent_link.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>

#include "base/may_block.h"
#include "base/status_macros.h"
#include "base/unix_socket.h"
#include "policy/identity.h"
#include "tenancy/hold_store.h"

namespace rdmashim::broker {
namespace {

UniqueFd ConnectToAgent() {
  // The agent gives up on others sooner, so that its own reason arrives.
  constexpr timeval kPatience = {9, 0};
  UniqueFd link =
      UnixSocket(SOCK_SEQPACKET | SOCK_NONBLOCK, control::kAgentSocket, SocketEnd::kConnected);
  if (fcntl(link.get(), F_SETFL, 0) != 0 ||
      setsockopt(link.get(), SOL_SOCKET, SO_RCVTIMEO, &kPatience, sizeof kPatience) != 0)
    return {};
  return link;
}

}  // namespace

void AgentLink::Want(const std::vector<std::string>& entries) {
  // A program can add some with each nested launch. One that finds no room names nobody.
  constexpr size_t kMostEntries = 64;
  const MutexLock lock(mutex_);
  for (const std::string& entry : entries) {
    if (policy::NamesOwners(entry) && entries_.size() < kMostEntries &&
        entries_.insert(entry).second)
      ++revision_;
  }
}

void AgentLink::SetAddresses(std::vector<control::Address> addresses) {
  // An announcement must fit in one frame.
  constexpr size_t kMostAddresses = 256;
  addresses.resize(std::min(addresses.size(), kMostAddresses));
  const MutexLock lock(mutex_);
  if (std::exchange(addresses_, addresses) != addresses) ++revision_;
}

control::Announcement AgentLink::Announcement() {
  const MutexLock lock(mutex_);
  return {sandbox_, {entries_.begin(), entries_.end()}, addresses_};
}

absl::Status AgentLink::Announce() {
  MutexLock lock(mutex_);
  const uint64_t revision = revision_;
  if (announced_ == revision) return absl::OkStatus();
  lock.unlock();
  const control::Announcement announcement = Announcement();
  RETURN_IF_ERROR(Exchange(announcement).status());
  lock.lock();
  if (revision > announced_) confirmed_ = announcement.addresses;
  announced_ = std::max(announced_, revision);
  return absl::OkStatus();
}

bool AgentLink::HasConfirmed(const control::Address& address) {
  const MutexLock lock(mutex_);
  return std::ranges::count(confirmed_, address) != 0;
}

absl::StatusOr<control::Message> AgentLink::Exchange(const control::Message& request) {
  constexpr size_t kMostIdle = 16;
  const MayBlock waiting;
  MutexLock lock(mutex_);
  UniqueFd link;
  if (!idle_links_.empty()) {
    link = std::move(idle_links_.back());
    idle_links_.pop_back();
  }
  lock.unlock();
  // A link that was kept may be to an agent that has since restarted.
  if (!link || !control::SendMessage(link.get(), request)) {
    link = ConnectToAgent();
    if (!link || !control::SendMessage(link.get(), request)) {
      return absl::UnavailableError(
          "this node's rdmashim-agent is not running; have the cluster's administrator start it");
    }
  }
  control::Frame frame;
  if (!control::Receive(link.get(), frame)) {
    return absl::UnavailableError(
        "this node's rdmashim-agent did not answer; try again, or have its log looked at");
  }
  absl::StatusOr<control::Message> answer = control::ReceiveMessage(link.get(), frame);
  lock.lock();
  if (idle_links_.size() < kMostIdle) idle_links_.push_back(std::move(link));
  return answer;
}

absl::StatusOr<control::Peer> AgentLink::Ask(control::Question question) {
  RETURN_IF_ERROR(Announce());
  question.sandbox = sandbox_;
  ASSIGN_OR_RETURN(control::Message answer, Exchange(question));
  if (auto* peer = std::get_if<control::Peer>(&answer)) return std::move(*peer);
  return absl::InternalError("this node's rdmashim-agent is of another release; restart it");
}

std::set<AgentLink::Key> AgentLink::Take(const control::SetPeers& update) {
  // A peer that has gone is remembered, as an answer that names it may still be on its way.
  constexpr size_t kMostGone = 4096;
  const MutexLock lock(mutex_);
  std::set<Key> changed;
  ++updates_;
  for (const control::Peer& peer : update.peers) {
    const Key key(peer.address, peer.sandbox);
    const auto [known, fresh] = known_.try_emplace(key);
    if (fresh ? peer.names.empty() : peer.names != known->second.peer.names) changed.insert(key);
    known->second = {peer, update.incarnation, updates_};
    if (peer.names.empty()) gone_.push_back(key);
  }
  for (; gone_.size() > kMostGone; gone_.pop_front()) {
    const auto oldest = known_.find(gone_.front());
    if (oldest != known_.end() && oldest->second.peer.names.empty()) known_.erase(oldest);
  }
  return changed;
}

uint64_t AgentLink::updates() {
  const MutexLock lock(mutex_);
  return updates_;
}

control::Lease AgentLink::ReadLease() {
  control::Lease lease;
  // A later agent may have made another file.
  for (const bool is_kept : {true, false}) {
    if (!is_kept) lease_ = UniqueFd(open(control::kAgentLease, O_RDONLY | O_CLOEXEC));
    if (pread(lease_.get(), &lease, sizeof lease, 0) == sizeof lease &&
        lease.until_ns > tenancy::BootNanoseconds())
      return lease;
  }
  return {};
}

std::vector<control::Peer> AgentLink::KnownAt(const control::Address& address) {
  const MutexLock lock(mutex_);
  std::vector<control::Peer> peers;
  std::optional<control::Lease> lease;
  for (auto one = known_.lower_bound({address, ""});
       one != known_.end() && one->first.first == address; ++one) {
    if (one->second.peer.names.empty()) continue;
    if (!lease) lease = ReadLease();
    if (one->second.incarnation == lease->incarnation) peers.push_back(one->second.peer);
  }
  return peers;
}

std::optional<std::string> AgentLink::NamesOf(const Key& peer, uint64_t after) {
  const MutexLock lock(mutex_);
  const auto found = known_.find(peer);
  if (found == known_.end() || found->second.update <= after) return std::nullopt;
  return found->second.peer.names;
}

}  // namespace rdmashim::broker
