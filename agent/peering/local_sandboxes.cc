#include "agent/peering/local_sandboxes.h"

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/printable.h"
#include "control/client.h"

namespace rdmashim::agent {
namespace {

// NotFound if the sandbox has ended.
void AskBroker(Loop& loop, const control::Entry& entry, control::Message request,
               Done<control::Message> done) {
  const auto answer =
      std::make_shared<absl::StatusOr<control::Message>>(absl::NotFoundError("it has ended"));
  loop.Offload(
      [entry, request = std::move(request), answer] {
        for (control::Reply& reply : control::Ask({entry}, request))
          *answer = std::move(reply.answer);
      },
      [answer, done = std::move(done)] { done(std::move(*answer)); });
}

// A broker that has died, or is of another release, will never answer.
bool IsFinal(const absl::Status& status) {
  return absl::IsNotFound(status) || absl::IsAborted(status) || absl::IsUnimplemented(status);
}

void WarnOf(const Local& local, const absl::Status& status) {
  Log(LogLevel::kWarn,
      Printable(absl::StrCat("sandbox ", local->entry.sandbox, ": ", status.message())));
}

}  // namespace

Local LocalSandboxes::Find(const std::string& sandbox) const {
  const auto found = sandboxes_.find(sandbox);
  return found == sandboxes_.end() ? nullptr : found->second;
}

void LocalSandboxes::Sync() {
  absl::StatusOr<std::vector<control::Entry>> entries =
      control::ListSandboxes(control::Listing::kImposed);
  if (!entries.ok()) return Log(LogLevel::kWarn, std::string(entries.status().message()));
  std::map<std::string, Local> earlier = std::exchange(sandboxes_, {});
  bool has_new = false;
  for (control::Entry& entry : *entries) {
    auto known = earlier.extract(entry.sandbox);
    has_new |= known.empty();
    const Local local =
        known ? known.mapped() : std::make_shared<LocalSandbox>(LocalSandbox{entry});
    sandboxes_[entry.sandbox] = local;
    local->entry = std::move(entry);
  }
  for (const auto& [sandbox, local] : earlier) {
    local->has_ended = true;
    directory_.Forget(sandbox);
    Finish(local, absl::NotFoundError("the sandbox has ended"));
    hooks_.ended(local);
  }
  for (const auto& [sandbox, local] : sandboxes_) Advance(local);
  ForgetEarlierAgentsOnce();
  if (has_new || !earlier.empty()) hooks_.changed();
}

void LocalSandboxes::ForgetEarlierAgentsOnce() {
  std::vector<std::string> live;
  for (const auto& [sandbox, local] : sandboxes_) {
    if (has_forgotten_ || !local->has_announced) return;
    live.push_back(sandbox);
  }
  if (!std::exchange(has_forgotten_, true)) directory_.ForgetAllBut(live);
}

void LocalSandboxes::Advance(const Local& local) {
  if (local->is_busy || local->is_admitted || local->has_ended) return;
  if (local->has_announced) return Admit(local);
  local->is_busy = true;
  const auto take = [this, local](absl::StatusOr<control::Message> answer) {
    local->is_busy = false;
    // To admit a pod without its addresses would withdraw them, and so cut its connections.
    if (!answer.ok() && !IsFinal(answer.status()) && !local->has_announced)
      return Finish(local, absl::UnavailableError(answer.status().message()));
    if (answer.ok() && !local->has_announced)
      local->announcement = std::get<control::Announcement>(*std::move(answer));
    else if (answer.ok())
      local->announcement.peers = std::get<control::Announcement>(*std::move(answer)).peers;
    local->has_announced = true;
    Advance(local);
    ForgetEarlierAgentsOnce();
  };
  AskBroker(loop_, local->entry, control::AnnouncementRequest(), take);
}

void LocalSandboxes::Admit(const Local& local) {
  local->is_busy = local->is_admitted = true;
  const auto take = [this, local](absl::StatusOr<Resident> resident) {
    local->is_busy = false;
    if (local->has_ended) return;
    if (!local->is_admitted) return Advance(local);  // it has announced again meanwhile
    local->is_admitted = resident.ok();
    if (resident.ok()) SetResident(*resident);
    if (!resident.ok()) WarnOf(local, resident.status());
    Finish(local, resident.status());
  };
  const control::Entry& entry = local->entry;
  if (entry.owner.contains("job") || entry.owner.contains("pod"))
    return directory_.Admit(entry, local->announcement, take);
  // A plain container is nobody's but its own.
  loop_.Post([take, resident = Resident{entry.sandbox, control::IdentityOf(entry, entry.sandbox)}] {
    take(resident);
  });
}

void LocalSandboxes::Finish(const Local& local, const absl::Status& status) {
  for (const Done<Local>& done : std::exchange(local->waiting, {}))
    status.ok() ? done(local) : done(status);
}

void LocalSandboxes::SetResident(const Resident& resident) {
  const Local local = Find(resident.sandbox);
  if (!local) return;
  local->resident = resident;
  hooks_.changed();
  hooks_.described(local);
}

void LocalSandboxes::WhenKnown(const std::string& sandbox, const Done<Local>& done) {
  if (!sandboxes_.contains(sandbox)) Sync();
  const Local local = Find(sandbox);
  if (!local) return done(absl::NotFoundError("the sandbox has ended"));
  if (local->resident) return done(local);
  local->waiting.push_back(done);
  Advance(local);
}

void LocalSandboxes::Announce(control::Announcement announcement, const Done<Local>& done) {
  if (!sandboxes_.contains(announcement.sandbox)) Sync();
  const Local local = Find(announcement.sandbox);
  if (!local) return done(absl::NotFoundError("the sandbox has ended"));
  control::Announcement& known = local->announcement;
  if (!local->has_announced || known.entries != announcement.entries ||
      known.addresses != announcement.addresses) {
    announcement.peers = std::move(known.peers);
    known = std::move(announcement);
    local->has_announced = true;
    local->is_admitted = false;
  }
  if (local->is_admitted && !local->is_busy) return done(local);
  local->waiting.push_back(done);
  Advance(local);
}

void LocalSandboxes::SetPeer(const Local& local, control::Peer peer) {
  const LocalSandbox::PeerKey key(peer.address, peer.sandbox);
  if (!IsNamed(peer.names, local->announcement.entries)) {
    if (local->peers.erase(key) == 0) return;
    peer = {peer.address, peer.sandbox};
    hooks_.peer_ended(local, peer);
  } else if (std::exchange(local->peers[key], peer) == peer) {
    return;
  }
  local->unsent.push_back(std::move(peer));
  if (local->sending_since) return;
  // After the rest of this turn's.
  local->sending_since = loop_.Now();
  loop_.Post([this, local] { Send(local); });
}

void LocalSandboxes::Send(const Local& local) {
  if (local->unsent.empty() || local->has_ended) return local->sending_since.reset();
  const size_t count = local->unsent.size();
  const auto next = [this, local, count](const absl::StatusOr<control::Message>& answer) {
    const absl::Status& status = answer.status();
    if (!status.ok() && !IsFinal(status) && !absl::IsFailedPrecondition(status))
      return loop_.After(absl::Seconds(1), [this, local] { Send(local); });
    if (absl::IsFailedPrecondition(status)) WarnOf(local, status);
    local->unsent.erase(local->unsent.begin(), local->unsent.begin() + static_cast<ssize_t>(count));
    local->sending_since = loop_.Now();
    Send(local);
  };
  AskBroker(loop_, local->entry, control::SetPeers{incarnation_, local->unsent}, next);
}

bool LocalSandboxes::AreUpToDate() const {
  return std::ranges::none_of(sandboxes_, [now = loop_.Now()](const auto& item) {
    return now - item.second->sending_since.value_or(now) > absl::Seconds(1);
  });
}

}  // namespace rdmashim::agent
