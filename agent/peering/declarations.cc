#include "agent/peering/declarations.h"

#include "absl/strings/str_cat.h"
#include "tenancy/owners.h"

namespace rdmashim::agent {
namespace {

using tenancy::HoldStore;

// Whether the declarer's rules name that owner. One with no such rule asks only about a rival.
bool Concerns(const Declaration& declaration, const policy::Identity& owner) {
  const std::string names = policy::NamesOf(owner, declaration.identity, declaration.entries);
  return IsNamed(names, declaration.entries) || policy::HasName(names, "job");
}

}  // namespace

void Declarations::Answer(Declaration declaration, Done<FarOwner> done) {
  ++counts_.declarations_answered;
  const control::Aim aim = declaration.question.aim;
  const auto one = std::make_shared<Case>(Case{std::move(declaration), std::move(done)});
  if (one->declaration.question.of == control::Question::Of::kTcpPort) {
    return Offload(one, [aim] {
      return tenancy::CreatorOfTcpPort(aim.peer, aim.peer_qp).value_or(tenancy::Creator()).sandbox;
    });
  }
  const tenancy::LocalAddress* local = addresses_.Find(aim.peer, std::chrono::seconds(5));
  if (local == nullptr) local = addresses_.Find(aim.peer, tenancy::Addresses::kRecent);
  if (local == nullptr) return one->done(FarOwner{true});
  one->source = local->source;
  one->device = local->device_index;
  one->port = local->port;
  FindQp(one);
}

void Declarations::FindQp(const SharedCase& one) {
  const std::optional<tenancy::TrackedQp> qp =
      restrack_.FindQp(one->device, one->port, one->declaration.question.aim.peer_qp);
  if (!qp) return AskBrokers(one);
  if (qp->of_kernel) return Conclude(one, "");
  one->pd = qp->pd;
  const auto known =
      qp->pd ? sandboxes_by_pd_.find({one->device, *qp->pd}) : sandboxes_by_pd_.end();
  if (known != sandboxes_by_pd_.end()) return Conclude(one, known->second);
  const auto creator = tenancy::CreatorOf(restrack_.CreatorOf(one->device, *qp));
  if (!creator) return AskBrokers(one);
  constexpr size_t kMostPdsKept = 1 << 14;
  if (sandboxes_by_pd_.size() == kMostPdsKept) sandboxes_by_pd_.clear();
  if (qp->pd) sandboxes_by_pd_[{one->device, *qp->pd}] = creator->sandbox;
  Conclude(one, creator->sandbox);
}

// The QP is DEVX's, or has had no port yet, or its creators have exited, or there is none.
void Declarations::AskBrokers(const SharedCase& one) {
  std::vector<control::Entry> entries;
  for (const auto& [sandbox, local] : sandboxes_.all()) {
    if (!local->resident || Concerns(one->declaration, local->resident->identity))
      entries.push_back(local->entry);
  }
  if (entries.empty()) return Conclude(one, "");
  Offload(one, [entries = std::move(entries),
                qp = control::HasQp{one->device, one->declaration.question.aim.peer_qp}] {
    return tenancy::AskWhoHas(entries, qp).value_or("");
  });
}

void Declarations::Offload(const SharedCase& one, std::function<std::string()> find_sandbox) {
  const auto sandbox = std::make_shared<std::string>();
  loop_.Offload([sandbox, find = std::move(find_sandbox)] { *sandbox = find(); },
                [this, one, sandbox] { Conclude(one, *sandbox); });
}

void Declarations::Conclude(const SharedCase& one, const std::string& sandbox) {
  if (sandbox.empty()) return one->done(FarOwner{true});
  sandboxes_.WhenKnown(sandbox, [this, one](const absl::StatusOr<Local>& local) {
    if (absl::IsNotFound(local.status())) return one->done(FarOwner{true});
    if (!local.ok()) return one->done(local.status());
    const Resident& resident = *(*local)->resident;
    if (one->declaration.question.own_qp && Concerns(one->declaration, resident.identity))
      return Reserve(one, *local, 0);
    one->done(FarOwner{true, resident});
  });
}

void Declarations::Reserve(const SharedCase& one, const Local& local, int evictions) {
  constexpr int kMostEvictions = 8;
  constexpr size_t kMostReservations = 1 << 18;
  const control::Question& question = one->declaration.question;
  const std::string& sandbox = local->entry.sandbox;
  if (local->has_ended) return one->done(FarOwner{true});
  Reservations& reservations = reservations_[sandbox];
  if (reservations.made.size() >= reservations.prune_at) Prune(sandbox, reservations);
  if (reservations.made.size() >= kMostReservations) {
    return one->done(absl::ResourceExhaustedError(
        absl::StrCat(kMostReservations, " connections to the peer's job there are begun already")));
  }
  const control::Aim aim = {one->source, tenancy::AsPeer(question.aim.source), *question.own_qp};
  const tenancy::Holder holder = {
      .sandbox = sandbox,
      .qp = question.aim.peer_qp,
      .second = tenancy::BootNanoseconds() / 1'000'000'000,
      .peer_sandbox = question.sandbox,
      .names = question.holds_aim ? local->NamesOf(one->declaration.identity) : ""};
  const bool is_job = local->entry.owner.contains("job");
  const absl::StatusOr<HoldStore::Claimed> claimed =
      (is_job ? of_jobs_ : of_pods_).Claim(aim, holder);
  if (!claimed.ok()) return one->done(claimed.status());
  if (claimed->outcome != HoldStore::Claimed::Outcome::kRival) {
    if (claimed->holder.broker == 0)
      reservations.made[aim] = {one->device, one->port, holder.qp, one->pd};
    one->done(FarOwner{true, local->resident});
    return reserved_(local, {aim.peer, question.sandbox, holder.names});
  }
  const auto status = std::make_shared<absl::Status>(absl::UnavailableError("it aims there again"));
  const auto evict = [=, rival = *claimed] {
    if (evictions < kMostEvictions)
      *status = HoldStore::Evict(aim, rival, holder, HoldStore::Kind::kImposed);
  };
  loop_.Offload(evict, [=, this] {
    ++counts_.holds_taken_over;
    if (status->ok()) return Reserve(one, local, evictions + 1);
    one->done(absl::FailedPreconditionError(
        absl::StrCat("another job there has a QP that is aimed at this one, and is not ended: ",
                     status->message())));
  });
}

// A broker removes the reservation that its QP takes up. The others would stay for good.
void Declarations::Prune(const std::string& sandbox, Reservations& reservations) {
  std::erase_if(reservations.made, [&](const auto& item) {
    const auto& [aim, made] = item;
    const std::optional<tenancy::Holder> holder = of_jobs_.Read(aim);
    if (!holder || holder->sandbox != sandbox || holder->broker != 0) return true;
    if (!made.pd ||
        restrack_.FindQp(made.device, made.port, made.qp).value_or(tenancy::TrackedQp()).pd ==
            made.pd)
      return false;
    of_jobs_.Release(aim);
    return true;
  });
  constexpr size_t kFewestPruned = 8192;
  reservations.prune_at = 2 * reservations.made.size() + kFewestPruned;
}

void Declarations::SandboxEnded(const std::string& sandbox) {
  reservations_.erase(sandbox);
  loop_.Offload([] { tenancy::TidyImposedHolds(); }, [] {});
}

}  // namespace rdmashim::agent
