#include "broker/peers/agent_link.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/socket.h>

#include <algorithm>

#include "base/may_block.h"
#include "base/status_macros.h"
#include "base/unix_socket.h"
#include "policy/identity.h"
#include "tenancy/hold_store.h"

namespace rdmashim::broker {
namespace {

UniqueFd ConnectToAgent(const std::string& socket) {
  // The agent gives up on others sooner, so that its own reason arrives.
  constexpr timeval kPatience = {9, 0};
  UniqueFd link = UnixSocket(SOCK_SEQPACKET | SOCK_NONBLOCK, socket, SocketEnd::kConnected);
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

bool AgentLink::WantsOnlyJob() {
  const MutexLock lock(mutex_);
  return entries_.size() == 1 && *entries_.begin() == policy::kJobPeers;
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
    link = ConnectToAgent(socket_);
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

absl::StatusOr<control::Message> AgentLink::Send(const Route& route, Batch& batch) try {
  const auto& [of, source, peer] = route;
  control::Question question = {sandbox_, of, source, peer};
  question.connects.reserve(batch.askers.size());
  size_t room = 4096;  // for advances, as a question must fit in one frame
  for (Batch::Asker& asker : batch.askers) {
    if (std::optional<control::QpPair> connect = asker.prepare()) {
      std::vector<uint32_t>& qps = connect->advance.qps;
      qps.resize(std::min(qps.size(), room));
      room -= qps.size();
      asker.finding = question.connects.size();
      question.connects.push_back(*std::move(connect));
    }
  }
  if (question.connects.empty()) return control::Owners();
  return Exchange(std::move(question));
} catch (const std::exception&) {
  // The other askers would wait for ever.
  return absl::ResourceExhaustedError("the job's broker is out of memory");
}

void AgentLink::Lead(const Route& route, Lane& lane, Batch& batch) {
  ++lane.leaders;
  lane.has_returned.WaitFor(mutex_, gathering_, [&] { return lane.batches_out == 0; });
  // Ranks that wait for this core would each ask a moment later. With a core to spare, it is free.
  for (size_t joined = 0; std::exchange(joined, batch.askers.size()) != batch.askers.size();) {
    const MutexUnlock unlocked(mutex_);
    sched_yield();
  }
  if (lane.next.get() == &batch) lane.next.reset();
  ++lane.batches_out;
  absl::StatusOr<control::Message> answer = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const MutexUnlock unlocked(mutex_);
    return Send(route, batch);
  }();
  batch.answer = std::move(answer);
  if (--lane.batches_out == 0) lane.has_returned.NotifyAll();
  if (--lane.leaders == 0) lanes_.erase(route);
}

absl::StatusOr<AgentLink::Answer> AgentLink::Ask(control::Question::Of of,
                                                 const control::Aim& aim) {
  return Ask(of, aim, [&] { return std::optional(control::QpPair{aim.peer_qp}); });
}

absl::StatusOr<AgentLink::Answer> AgentLink::Ask(control::Question::Of of, const control::Aim& aim,
                                                 Prepare prepare) {
  constexpr size_t kUsualAskers = 8;
  RETURN_IF_ERROR(Announce());
  const MayBlock waiting;
  const Route route(of, aim.source, aim.peer);
  MutexLock lock(mutex_);
  Lane& lane = lanes_[route];
  const bool leads = !lane.next || lane.next->askers.size() == control::kMostConnects;
  const std::shared_ptr<Batch> batch = leads ? std::make_shared<Batch>() : lane.next;
  const size_t place = batch->askers.size();
  batch->askers.reserve(kUsualAskers);
  batch->askers.push_back({prepare});
  if (leads) {
    lane.next = batch;
    Lead(route, lane, *batch);
  }
  batch->answered.Wait(mutex_, [&] { return batch->answer.has_value(); });
  lock.unlock();
  if (leads) batch->answered.NotifyAll();

  RETURN_IF_ERROR(batch->answer->status());
  const std::optional<size_t> index = batch->askers[place].finding;
  if (!index) return Answer{{aim.peer}};
  const auto* answer = std::get_if<control::Owners>(&**batch->answer);
  if (answer == nullptr || *index >= answer->findings.size())
    return absl::InternalError("an rdmashim-agent is of another release; upgrade or restart it");
  const auto& [owner, failure, reserved] = answer->findings[*index];
  if (!failure.empty()) return absl::UnavailableError(failure);
  if (!owner || *owner >= answer->owners.size()) return Answer{{aim.peer}};
  return Answer{answer->owners[*owner], reserved};
}

std::set<AgentLink::Key> AgentLink::Take(const control::SetPeers& update) {
  // A peer that has gone is remembered, as an answer that names it may still be on its way.
  constexpr size_t kMostGone = 4096;
  const MutexLock lock(mutex_);
  std::set<Key> changed;
  ++updates_;
  incarnation_ = update.incarnation;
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

bool AgentLink::HasLease() {
  // An agent ends its lease early when it is cut off. Nothing rests on that being seen at once.
  constexpr int64_t kLongestKeptNs = 50'000'000;
  const int64_t now = tenancy::BootNanoseconds();
  if (now - lease_read_ns_ > kLongestKeptNs || lease_.incarnation != incarnation_) {
    const UniqueFd file(open(control::kAgentLease, O_RDONLY | O_CLOEXEC));
    if (read(file.get(), &lease_, sizeof lease_) != sizeof lease_) lease_ = {};
    lease_read_ns_ = now;
  }
  return lease_.incarnation == incarnation_ && lease_.until_ns > now;
}

void AgentLink::ForEachNamedAt(const control::Address& address,
                               absl::FunctionRef<void(const control::Peer&)> visit) const {
  for (auto one = known_.lower_bound({address, {}});
       one != known_.end() && one->first.first == address; ++one) {
    if (!one->second.peer.names.empty() && one->second.incarnation == incarnation_)
      visit(one->second.peer);
  }
}

AgentLink::AtAddress AgentLink::At(const control::Address& address) {
  const MutexLock lock(mutex_);
  const control::Peer* last = nullptr;
  size_t count = 0;
  ForEachNamedAt(address, [&](const control::Peer& one) {
    last = &one;
    ++count;
  });
  AtAddress at = {updates_, count != 0};
  if (count == 1 && last->is_sole && HasLease()) at.sole = *last;
  return at;
}

std::string AgentLink::NamesAt(const control::Address& address) {
  const MutexLock lock(mutex_);
  std::string names;
  ForEachNamedAt(address, [&](const control::Peer& one) { names += one.names; });
  return names.empty() || HasLease() ? names : "";
}

std::optional<std::string> AgentLink::NamesOf(const Key& peer, uint64_t after) {
  const MutexLock lock(mutex_);
  const auto found = updates_ > after ? known_.find(peer) : known_.end();
  if (found == known_.end() || found->second.update <= after) return std::nullopt;
  return found->second.peer.names;
}

}  // namespace rdmashim::broker
