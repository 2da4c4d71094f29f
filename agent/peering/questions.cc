#include "agent/peering/questions.h"

#include "absl/strings/str_cat.h"

namespace rdmashim::agent {
namespace {

using control::Address;
using control::Peer;
using control::Question;

bool HasSandbox(const Census& census, const std::string& sandbox) {
  return std::ranges::count(census.residents, sandbox, &Resident::sandbox) != 0 ||
         std::ranges::count(census.unknown, sandbox) != 0;
}

}  // namespace

struct Questions::Asking {
  void Answer(control::Owners owners) const {
    counts.unanswered += std::ranges::count_if(
        owners.findings, [](const control::Finding& one) { return !one.failure.empty(); });
    done(std::move(owners));
  }
  void AnswerAllWith(Peer owner) const {
    done(control::Owners{{std::move(owner)},
                         std::vector(question.connects.size(), control::Finding{0})});
  }
  void AnswerNobody() const { AnswerAllWith({question.peer}); }
  void Fail(const absl::Status& status) const {
    counts.unanswered += question.CountConnects();
    done(status);
  }

  Question question;
  Done<control::Owners> done;
  Peering::Counts& counts;
  Local local{};
};

void Questions::Answer(Question question, Done<control::Owners> done) {
  counts_.questions += question.CountConnects();
  const auto asking =
      std::make_shared<Asking>(Asking{std::move(question), std::move(done), counts_});
  sandboxes_.WhenKnown(asking->question.sandbox, [this,
                                                  asking](const absl::StatusOr<Local>& local) {
    if (!local.ok()) {
      return asking->Fail(absl::UnavailableError(absl::StrCat(
          "this node's rdmashim-agent cannot tell whose this job is: ", local.status().message())));
    }
    asking->local = *local;
    Ask(asking, !directory_.IsCurrent());
  });
}

void Questions::Ask(const SharedAsking& asking, bool afresh) {
  const auto found = [this, asking, afresh](const absl::StatusOr<Place>& place) {
    if (!place.ok()) return asking->Fail(place.status());
    const Address& address = asking->question.peer;
    if (const std::optional<Resident>& pod = place->pod) {
      SetPod(asking->local, address, pod);
      return asking->AnswerAllWith(
          {address, pod->sandbox, asking->local->NamesOf(pod->identity), true});
    }
    if (place->endpoint.empty()) return asking->AnswerNobody();
    asking->question.of == Question::Of::kAddress ? ListOwners(asking, place->endpoint, afresh)
                                                  : Declare(asking, place->endpoint, afresh);
  };
  Locate(asking->local, asking->question.peer, afresh, found);
}

// The broker asks only when what it has been told is not enough.
void Questions::ListOwners(const SharedAsking& asking, const std::string& endpoint, bool afresh) {
  const auto take = [=, this](const absl::StatusOr<const Census*>& census) {
    const Local& local = asking->local;
    const Address& address = asking->question.peer;
    if (!census.ok()) {
      nodes_.ForgetAddress(address);
      return asking->Fail(census.status());
    }
    if (!std::ranges::binary_search((*census)->addresses, address))
      return afresh ? asking->AnswerNobody() : Ask(asking, true);
    Track(local, address, endpoint);
    std::string names = AddResidents(local, address, **census);
    // The declaration will wait until the engine has said whose those are.
    if (!(*census)->unknown.empty()) {
      for (const std::string& entry : local->announcement.entries) names += entry + "\n";
    }
    asking->AnswerAllWith({address, "", std::move(names)});
  };
  nodes_.Read(endpoint, absl::ZeroDuration(), take);
}

void Questions::Declare(const SharedAsking& asking, const std::string& endpoint, bool afresh) {
  counts_.declarations_sent += asking->question.CountConnects();
  const auto declared = declared_.emplace(asking->question.peer, asking);
  auto take = [=, this](absl::StatusOr<PeerMessage> answer) {
    declared_.erase(declared);
    const Local& local = asking->local;
    const Address& address = asking->question.peer;
    // The node may have gone for good, and another have the address.
    auto* const far = answer.ok() ? &std::get<FarOwners>(*answer) : nullptr;
    if (far == nullptr || !far->has_address) nodes_.ForgetAddress(address);
    if (far == nullptr) return asking->Fail(answer.status());
    if (!far->has_address) return afresh ? asking->AnswerNobody() : Ask(asking, true);
    control::Owners owners = {.findings = std::move(far->findings)};
    for (control::Finding& one : owners.findings) {
      if (!one.failure.empty()) one.failure = Unanswered(endpoint, one.failure);
    }
    for (const Resident& resident : far->owners) {
      const Peer& peer = owners.owners.emplace_back(
          Peer{address, resident.sandbox, local->NamesOf(resident.identity)});
      if (!IsNamed(peer.names, local->announcement.entries) ||
          local->peers.contains({address, peer.sandbox}))
        continue;
      sandboxes_.SetPeer(local, peer);
      Track(local, address, endpoint);
    }
    asking->Answer(std::move(owners));
  };
  const LocalSandbox& local = *asking->local;
  nodes_.Call(endpoint,
              Declaration{asking->question, local.resident->identity, local.announcement.entries},
              kPeerPatience, std::move(take));
}

std::vector<const Question*> Questions::DeclaredTo(const Address& peer) const {
  std::vector<const Question*> questions;
  for (auto [one, end] = declared_.equal_range(peer); one != end; ++one)
    questions.push_back(&one->second->question);
  return questions;
}

// The node that has last claimed an address is asked without more ado, as it says if it has no
// longer.
void Questions::Locate(const Local& local, const Address& address, bool afresh,
                       const Done<Place>& done) {
  std::string endpoint = endpoint_here_(address);
  if (endpoint.empty()) endpoint = nodes_.EndpointOf(address);
  if (!endpoint.empty()) return done(Place{.endpoint = std::move(endpoint)});
  const Done<Place> or_afresh = [=, this](absl::StatusOr<Place> place) {
    if (afresh || (place.ok() && (place->pod || !place->endpoint.empty())) || local->has_ended)
      return done(std::move(place));
    Locate(local, address, true, done);
  };
  directory_.Locate(local->entry.sandbox, address, afresh,
                    [=, this](const absl::StatusOr<Directory::Location>& location) {
                      if (!location.ok()) {
                        return done(absl::UnavailableError(
                            absl::StrCat("this node's rdmashim-agent cannot find who has ",
                                         address.Text(), ": ", location.status().message())));
                      }
                      if (location->pod) return done(Place{location->pod});
                      // A job that tries one address after another must not keep all its nodes
                      // busy.
                      Search(location->nodes, address, afresh ? absl::Seconds(2) : absl::Minutes(1),
                             or_afresh);
                    });
}

void Questions::Search(const std::vector<ClusterNode>& candidates, const Address& address,
                       absl::Duration age, const Done<Place>& done) {
  struct Progress {
    size_t left;
    absl::Status status{};
    Done<Place> done;
  };
  if (candidates.empty()) return done(Place());
  const auto progress =
      std::make_shared<Progress>(Progress{.left = candidates.size(), .done = done});
  for (const ClusterNode& node : candidates) {
    nodes_.Read(
        node.endpoint, age,
        [progress, address, endpoint = node.endpoint](const absl::StatusOr<const Census*>& census) {
          const bool has_it =
              census.ok() && std::ranges::binary_search((*census)->addresses, address);
          progress->status.Update(census.status());
          if ((--progress->left != 0 && !has_it) || !progress->done) return;
          const Done<Place> finish = std::exchange(progress->done, nullptr);
          if (has_it) return finish(Place{.endpoint = endpoint});
          progress->status.ok() ? finish(Place()) : finish(progress->status);
        });
  }
}

void Questions::Track(const Local& local, const Address& address, const std::string& endpoint) {
  local->endpoints[address] = endpoint;
  nodes_.Watch(endpoint);
  // It may be older than the answer that has just come, so it only adds.
  if (const Census* census = nodes_.Current(endpoint)) AddResidents(local, address, *census);
}

std::string Questions::AddResidents(const Local& local, const Address& address,
                                    const Census& census) {
  const auto endpoint = local->endpoints.find(address);
  const bool has_one_owner = census.residents.size() == 1 && census.unknown.empty() &&
                             endpoint != local->endpoints.end() &&
                             nodes_.Current(endpoint->second) != nullptr &&
                             std::ranges::binary_search(census.addresses, address);
  std::string all_names;
  for (const Resident& resident : census.residents) {
    std::string names = local->NamesOf(resident.identity);
    all_names += names;
    sandboxes_.SetPeer(local, {address, resident.sandbox, std::move(names),
                               has_one_owner && resident.has_whole_node});
  }
  return all_names;
}

void Questions::Retain(const Local& local, const Address& address,
                       absl::FunctionRef<bool(Peer&)> keeps) {
  std::vector<Peer> there;
  for (auto one = local->peers.lower_bound({address, ""});
       one != local->peers.end() && one->first.first == address; ++one)
    there.push_back(one->second);
  for (Peer& peer : there) {
    if (!keeps(peer)) peer.names.clear();
    sandboxes_.SetPeer(local, std::move(peer));
  }
}

void Questions::Hear(const std::string& endpoint, const Census* census) {
  for (const auto& [sandbox, local] : sandboxes_.all()) {
    for (const auto& [address, at] : local->endpoints) {
      if (at != endpoint) continue;
      // Out of reach, a node keeps its connections, and is asked about each new one.
      Retain(local, address, [&](Peer& peer) {
        peer.is_sole &= census != nullptr && census->unknown.empty();
        return census == nullptr || HasSandbox(*census, peer.sandbox);
      });
      if (census != nullptr) AddResidents(local, address, *census);
    }
  }
}

void Questions::SetPod(const Local& local, const Address& address,
                       const std::optional<Resident>& pod) {
  Retain(local, address, [&](const Peer& peer) { return pod && pod->sandbox == peer.sandbox; });
  if (!pod) return;
  local->endpoints.erase(address);
  nodes_.ForgetAddress(address);
  sandboxes_.SetPeer(local, {address, pod->sandbox, local->NamesOf(pod->identity), true});
}

void Questions::Follow(const Local& local, const Peer& peer) {
  const LocalSandbox::PeerKey key(peer.address, peer.sandbox);
  if (local->has_ended || !IsNamed(peer.names, local->announcement.entries) ||
      local->peers.contains(key))
    return;
  const auto again = [=, this] {
    loop_.After(absl::Seconds(2), [=, this] { Follow(local, peer); });
  };
  Locate(local, peer.address, !directory_.IsCurrent(),
         [=, this](const absl::StatusOr<Place>& place) {
           if (!place.ok()) return again();
           if (place->endpoint.empty()) {
             local->peers.try_emplace(key, Peer{peer.address, peer.sandbox});
             return SetPod(local, peer.address, place->pod);
           }
           nodes_.Read(
               place->endpoint, absl::ZeroDuration(),
               [=, this, endpoint = place->endpoint](const absl::StatusOr<const Census*>& census) {
                 if (!census.ok()) return again();
                 sandboxes_.SetPeer(local, peer);
                 Track(local, peer.address, endpoint);
                 Hear(endpoint, *census);
               });
         });
}

void Questions::Rename(const Local& local) {
  for (const auto& [address, endpoint] : local->endpoints) {
    if (const Census* census = nodes_.Current(endpoint)) AddResidents(local, address, *census);
  }
  std::vector<Peer> peers = std::exchange(local->announcement.peers, {});
  for (const Peer& peer : peers) Follow(local, peer);
  // The directory has each pod's identity.
  for (const auto& [key, peer] : local->peers) {
    if (local->endpoints.contains(peer.address)) continue;
    directory_.Locate(
        local->entry.sandbox, peer.address, false,
        [=, this, address = peer.address](const absl::StatusOr<Directory::Location>& at) {
          if (at.ok() && at->pod) return SetPod(local, address, at->pod);
          Locate(local, address, true, [=, this](const absl::StatusOr<Place>& place) {
            if (place.ok() && place->endpoint.empty()) SetPod(local, address, place->pod);
          });
        });
  }
}

}  // namespace rdmashim::agent
