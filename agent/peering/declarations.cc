#include "agent/peering/declarations.h"

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "control/client.h"
#include "host/netlink.h"
#include "tenancy/owners.h"

namespace rdmashim::agent {
namespace {

using tenancy::HoldStore;

constexpr size_t kUsualConnects = 16;
constexpr size_t kMostReservations = 1 << 18;  // for one sandbox

// Whether the declarer's rules name that owner. One with no such rule asks only about a rival.
bool Concerns(const Declaration& declaration, const policy::Identity& owner) {
  const std::string names = policy::NamesOf(owner, declaration.identity, declaration.entries);
  return IsNamed(names, declaration.entries) || policy::HasName(names, "job");
}

// The sandbox that is declaring the same connection from this end. Its broker has had the kernel
// confirm the QP, and holds the aim, so nothing is left to find out or to reserve.
const std::string* FindMirror(const control::Question& far, const control::QpPair& connect,
                              std::span<const control::Question* const> own) {
  if (!connect.own_qp) return nullptr;
  const auto is_mirror = [&](const control::QpPair& one) {
    return one.peer_qp == connect.own_qp && one.own_qp == connect.peer_qp && one.holds_aim;
  };
  for (const control::Question* question : own) {
    if (tenancy::AsPeer(question->source) == far.peer &&
        std::ranges::any_of(question->connects, is_mirror))
      return &question->sandbox;
  }
  return nullptr;
}

}  // namespace

struct Declarations::Batch {
  // What is worked out once for each of `answer.owners`.
  struct Owner {
    Local local;
    bool is_concerned;
    std::string names;  // by which it knows the declarer
    bool may_connect_unasked = false;
  };

  [[nodiscard]] const control::QpPair& operator[](const Case& one) const {
    return declaration.question.connects[one.index];
  }

  // From here to one of the declarer's QPs.
  [[nodiscard]] control::Aim AimAt(uint32_t qp) const {
    return {source, tenancy::AsPeer(declaration.question.source), qp};
  }
  [[nodiscard]] tenancy::Holder HolderFor(const Owner& owner, uint32_t qp, bool may_connect) const {
    return {.sandbox = owner.local->entry.sandbox,
            .qp = qp,
            .second = tenancy::BootNanoseconds() / 1'000'000'000,
            .peer_sandbox = declaration.question.sandbox,
            .names = may_connect ? owner.names : ""};
  }

  Declaration declaration;
  std::function<void(FarOwners)> done;
  size_t unfinished = declaration.question.connects.size();
  FarOwners answer = {.has_address = true, .findings = std::vector<control::Finding>(unfinished)};
  std::vector<Owner> owners{};
  // Of the port that has the QPs.
  control::Address source{};
  uint32_t device = 0;
  uint32_t port = 0;
};

void Declarations::Answer(Declaration declaration, std::span<const control::Question* const> own,
                          std::function<void(FarOwners)> done) {
  const auto batch = std::make_shared<Batch>(Batch{std::move(declaration), std::move(done)});
  const control::Question& question = batch->declaration.question;
  counts_.declarations_answered += question.CountConnects();
  if (question.of == control::Question::Of::kTcpPort) {
    for (size_t i = 0; i < question.connects.size(); ++i) {
      Offload({batch, i}, [address = question.peer, port = question.connects[i].peer_qp] {
        return tenancy::CreatorOfTcpPort(address, port).value_or(tenancy::Creator()).sandbox;
      });
    }
    return;
  }
  if (!FindPort(*batch, std::chrono::minutes(1)) && !FindPort(*batch, tenancy::Addresses::kRecent))
    return batch->done(std::move(batch->answer));
  if (question.of == control::Question::Of::kWithdrawal) {
    Withdraw(*batch);
    return batch->done(std::move(batch->answer));
  }
  absl::InlinedVector<size_t, kUsualConnects> indexes;
  absl::InlinedVector<uint32_t, kUsualConnects> numbers;
  for (size_t i = 0; i < question.connects.size(); ++i) {
    if (const std::string* sandbox = FindMirror(question, question.connects[i], own)) {
      Conclude({batch, i, true}, *sandbox);
      continue;
    }
    indexes.push_back(i);
    numbers.push_back(question.connects[i].peer_qp);
  }
  absl::InlinedVector<std::optional<tenancy::TrackedQp>, kUsualConnects> qps(numbers.size());
  restrack_.FindQps(batch->device, batch->port, numbers, qps);
  // A driver that is loaded again gives the address a new device, with no event for the address.
  if (std::ranges::any_of(qps, std::logical_not()) && host::DeviceName(batch->device).empty() &&
      FindPort(*batch, tenancy::Addresses::kFresh))
    restrack_.FindQps(batch->device, batch->port, numbers, qps);
  for (size_t i = 0; i < qps.size(); ++i) FindSandbox({batch, indexes[i]}, qps[i]);
}

bool Declarations::FindPort(Batch& batch, tenancy::Clock::duration age) {
  const tenancy::LocalAddress* local = addresses_.Find(batch.declaration.question.peer, age);
  if (local == nullptr) return false;
  batch.source = local->source;
  batch.device = local->device_index;
  batch.port = local->port;
  return true;
}

void Declarations::FindSandbox(Case one, const std::optional<tenancy::TrackedQp>& qp) {
  const Batch& batch = *one.batch;
  if (!qp) return AskBrokers(one);
  if (qp->of_kernel) return Finish(one, {});
  one.pd = qp->pd;
  const auto known =
      qp->pd ? sandboxes_by_pd_.find({batch.device, *qp->pd}) : sandboxes_by_pd_.end();
  if (known != sandboxes_by_pd_.end()) return Conclude(one, known->second);
  const auto creator = tenancy::CreatorOf(restrack_.CreatorOf(batch.device, *qp));
  if (!creator) return AskBrokers(one);
  constexpr size_t kMostPdsKept = 1 << 14;
  if (sandboxes_by_pd_.size() == kMostPdsKept) sandboxes_by_pd_.clear();
  if (qp->pd) sandboxes_by_pd_[{batch.device, *qp->pd}] = creator->sandbox;
  Conclude(one, creator->sandbox);
}

// The QP is DEVX's, or has had no port yet, or its creators have exited, or there is none.
void Declarations::AskBrokers(const Case& one) {
  const Batch& batch = *one.batch;
  std::vector<control::Entry> entries;
  for (const auto& [sandbox, local] : sandboxes_.all()) {
    if (!local->resident || Concerns(batch.declaration, local->resident->identity))
      entries.push_back(local->entry);
  }
  if (entries.empty()) return Finish(one, {});
  Offload(one,
          [entries = std::move(entries), qp = control::HasQp{batch.device, batch[one].peer_qp}] {
            return tenancy::AskWhoHas(entries, qp).value_or("");
          });
}

void Declarations::Offload(const Case& one, std::function<std::string()> find_sandbox) {
  const auto sandbox = std::make_shared<std::string>();
  loop_.Offload([sandbox, find = std::move(find_sandbox)] { *sandbox = find(); },
                [this, one, sandbox] { Conclude(one, *sandbox); });
}

// NOLINTNEXTLINE(misc-no-recursion): it comes again only with the owner in the batch
void Declarations::Conclude(const Case& one, const std::string& sandbox) {
  if (sandbox.empty()) return Finish(one, {});
  const Batch& batch = *one.batch;
  const auto known = std::ranges::find(batch.answer.owners, sandbox, &Resident::sandbox);
  if (known != batch.answer.owners.end()) {
    const auto owner = static_cast<uint32_t>(known - batch.answer.owners.begin());
    if (!batch[one].own_qp || !batch.owners[owner].is_concerned) return Finish(one, {owner});
    if (!one.is_held) return Reserve(one, owner, 0);
    return Finish(one, {.owner = owner, .reserved = ReserveAdvances(one, owner)});
  }
  sandboxes_.WhenKnown(sandbox, [this, one](const absl::StatusOr<Local>& local) {
    if (absl::IsNotFound(local.status())) return Finish(one, {});
    if (!local.ok()) return Finish(one, {.failure = std::string(local.status().message())});
    Batch& batch = *one.batch;
    const Resident& resident = *(*local)->resident;
    if (std::ranges::count(batch.answer.owners, resident.sandbox, &Resident::sandbox) == 0) {
      batch.answer.owners.push_back(resident);
      batch.owners.push_back({*local, Concerns(batch.declaration, resident.identity),
                              (*local)->NamesOf(batch.declaration.identity)});
    }
    Conclude(one, resident.sandbox);
  });
}

void Declarations::Reserve(const Case& one, uint32_t owner, int evictions) {
  constexpr int kMostEvictions = 8;
  Batch& batch = *one.batch;
  const control::QpPair& connect = batch[one];
  const Local local = batch.owners[owner].local;
  if (local->has_ended) return Finish(one, {});
  Reservations& reservations = reservations_[local->entry.sandbox];
  if (reservations.made.size() >= reservations.prune_at) Prune(local, reservations);
  if (reservations.made.size() >= kMostReservations) {
    return Finish(one, {.failure = absl::StrCat(kMostReservations,
                                                " connections to the peer's job there are begun "
                                                "already")});
  }
  const control::Aim aim = batch.AimAt(*connect.own_qp);
  if (reservations.dropping.contains(aim))
    return loop_.After(absl::Milliseconds(10), [=, this] { Reserve(one, owner, evictions); });
  const tenancy::Holder holder =
      batch.HolderFor(batch.owners[owner], connect.peer_qp, connect.holds_aim);
  const absl::StatusOr<HoldStore::Claimed> claimed = StoreOf(local).Claim(aim, holder);
  if (!claimed.ok()) return Finish(one, {.failure = std::string(claimed.status().message())});
  if (claimed->outcome != HoldStore::Claimed::Outcome::kRival) {
    if (claimed->holder.broker == 0) {
      Reservation& made = reservations.made[aim];
      if (claimed->outcome == HoldStore::Claimed::Outcome::kMade || made.advance_id == 0 ||
          made.advance_id != connect.own_advance)
        made = {batch.device, batch.port, holder.qp, one.pd};
    }
    batch.owners[owner].may_connect_unasked |= connect.holds_aim;
    return Finish(one, {.owner = owner, .reserved = ReserveAdvances(one, owner)});
  }
  const auto status = std::make_shared<absl::Status>(absl::UnavailableError("it aims there again"));
  const auto evict = [=, rival = *claimed] {
    if (evictions < kMostEvictions)
      *status = HoldStore::Evict(aim, rival, holder, HoldStore::Kind::kImposed);
  };
  loop_.Offload(evict, [=, this] {
    ++counts_.holds_taken_over;
    if (status->ok()) return Reserve(one, owner, evictions + 1);
    Finish(one,
           {.failure = absl::StrCat("another job there has a QP that is aimed at this one, and "
                                    "is not ended: ",
                                    status->message())});
  });
}

// An advance is a guess, so it reserves only an aim that is free. A QP that it leaves out is
// declared as it connects.
std::vector<uint32_t> Declarations::ReserveAdvances(const Case& one, uint32_t owner) {
  Batch& batch = *one.batch;
  Batch::Owner& of = batch.owners[owner];
  const auto& [id, qps] = batch[one].advance;
  std::vector<uint32_t> reserved;
  // The agent would not hear of the end of a peer that the sandbox's rules do not name.
  if (qps.empty() || of.local->has_ended || !IsNamed(of.names, of.local->announcement.entries))
    return reserved;
  Reservations& reservations = reservations_[of.local->entry.sandbox];
  HoldStore& store = StoreOf(of.local);
  const tenancy::Holder holder = batch.HolderFor(of, tenancy::Holder::kAnyQp, true);
  for (const uint32_t qp : qps) {
    const control::Aim aim = batch.AimAt(qp);
    if (reservations.made.size() >= kMostReservations / 2 || reservations.dropping.contains(aim))
      continue;
    const absl::StatusOr<HoldStore::Claimed> claimed = store.Claim(aim, holder);
    if (!claimed.ok() || claimed->outcome != HoldStore::Claimed::Outcome::kMade) continue;
    reservations.made[aim] = {batch.device, batch.port, holder.qp, {}, id};
    reserved.push_back(qp);
  }
  of.may_connect_unasked |= !reserved.empty();
  return reserved;
}

void Declarations::Finish(const Case& one, control::Finding finding) {
  Batch& batch = *one.batch;
  batch.answer.findings[one.index] = std::move(finding);
  if (--batch.unfinished != 0) return;
  batch.done(std::move(batch.answer));
  const control::Question& question = batch.declaration.question;
  for (const Batch::Owner& owner : batch.owners) {
    if (owner.may_connect_unasked)
      reserved_(owner.local, {tenancy::AsPeer(question.source), question.sandbox, owner.names});
  }
}

void Declarations::Withdraw(const Batch& batch) {
  for (auto& [sandbox, reservations] : reservations_) {
    std::vector<control::Aim> aims;
    for (const control::QpPair& connect : batch.declaration.question.connects) {
      for (const uint32_t qp : connect.advance.qps) {
        const auto made = reservations.made.find(batch.AimAt(qp));
        if (made == reservations.made.end() || made->second.advance_id != connect.advance.id)
          continue;
        aims.push_back(made->first);
        reservations.made.erase(made);
      }
    }
    if (const Local local = sandboxes_.Find(sandbox)) Drop(local, std::move(aims));
  }
}

void Declarations::PeerEnded(const Local& local, const control::Peer& peer) {
  const auto reservations = reservations_.find(local->entry.sandbox);
  if (reservations == reservations_.end()) return;
  std::vector<control::Aim> aims;
  std::erase_if(reservations->second.made, [&](const auto& item) {
    const auto& [aim, made] = item;
    if (made.advance_id == 0 || aim.peer != peer.address ||
        of_jobs_.Read(aim).value_or(tenancy::Holder()).peer_sandbox != peer.sandbox)
      return false;
    aims.push_back(aim);
    return true;
  });
  Drop(local, std::move(aims));
}

// A broker removes the reservation that a QP takes up. The others would stay for good.
void Declarations::Prune(const Local& local, Reservations& reservations) {
  constexpr size_t kFewestPruned = 8192;
  std::vector<control::Aim> stale;
  std::erase_if(reservations.made, [&](const auto& item) {
    const auto& [aim, made] = item;
    const std::optional<tenancy::Holder> holder = of_jobs_.Read(aim);
    if (!holder || holder->sandbox != local->entry.sandbox || holder->broker != 0) return true;
    const auto qp = made.pd ? restrack_.FindQp(made.device, made.port, made.qp) : std::nullopt;
    if (!made.pd || (qp && qp->pd == made.pd)) return false;
    stale.push_back(aim);
    return true;
  });
  // Each pruning reads all that are kept, so the next waits until they have doubled. Near the limit
  // it comes sooner, or stale ones would have honest connects refused.
  const size_t kept = reservations.made.size();
  const size_t room = kMostReservations - kept;
  reservations.prune_at = kept + std::min(kept + kFewestPruned, room / 2 + 1);
  Drop(local, std::move(stale));
}

void Declarations::Drop(const Local& local, std::vector<control::Aim> aims) {
  if (aims.empty()) return;
  reservations_[local->entry.sandbox].dropping.insert(aims.begin(), aims.end());
  const auto request =
      std::make_shared<const control::DropReservations>(control::DropReservations{std::move(aims)});
  loop_.Offload([entry = local->entry, request] { control::Ask({entry}, *request); },
                [this, local, request] {
                  if (local->has_ended) return;
                  std::set<control::Aim>& dropping = reservations_[local->entry.sandbox].dropping;
                  for (const control::Aim& aim : request->aims) dropping.erase(aim);
                });
}

void Declarations::SandboxEnded(const std::string& sandbox) {
  reservations_.erase(sandbox);
  loop_.Offload([] { tenancy::TidyImposedHolds(); }, [] {});
}

}  // namespace rdmashim::agent
