#include "agent/leases/lease_directory.h"

#include "absl/strings/str_cat.h"
#include "agent/leases/claims.h"
#include "agent/leases/locator.h"
#include "agent/leases/pod.h"

namespace rdmashim::agent {
namespace {

// One of this node's sandboxes.
struct Local {
  // "job" needs no watch of its own where the whole namespace has one.
  [[nodiscard]] std::set<std::string> Selectors() const {
    const policy::Identity& own = resident.identity;
    std::set<std::string> selectors;
    for (const std::string& entry : entries) {
      if (entry.starts_with(policy::kPodPeers))
        selectors.insert(InNamespace(policy::NamespaceOf(entry)));
      if (entry == "namespace" && pod) selectors.insert(InNamespace(own.space));
    }
    if (pod && std::ranges::count(entries, "job") != 0 &&
        !selectors.contains(InNamespace(own.space)))
      selectors.insert(InJob(own.job));
    return selectors;
  }

  Resident resident{};
  std::string pod_name{};  // empty unless it is a pod
  std::vector<std::string> entries{};
  std::vector<control::Address> addresses{};
  std::optional<Pod> pod{};
  std::vector<Done<Resident>> waiting{};
  bool is_admitted = false;
  int failures = 0;
  absl::Time next_relabel = absl::InfinitePast();
  Lifetime round{};  // of the latest attempt to bring it into order
};

class Leases : public LeaseDirectory {
 public:
  Leases(Loop& loop, AsyncApi& api, Settings settings)
      : loop_(loop),
        api_(api),
        node_(std::move(settings.node)),
        claims_(loop, api, LeasePaths(settings.space), {node_, "", settings.endpoint}),
        sets_(loop, api, LeasePaths(settings.space),
              [this](const auto& sandbox, const auto& address, const auto& pod) {
                listener_->AddressChanged(sandbox, address, pod);
              }),
        locator_(loop, api, LeasePaths(settings.space), sets_) {}

  void Start(Listener& listener) override { listener_ = &listener; }

  [[nodiscard]] bool IsCurrent() const override {
    return sets_.IsCurrent() && (!pods_ || pods_->state() != Reflector::State::kBroken);
  }

  void SetNeeded(bool is_needed) override {
    is_needed_ = is_needed;
    SwitchOnOrOff();
  }

  void SetNodeAddresses(const std::vector<control::Address>& addresses) override {
    claims_.SetShared(addresses);
  }

  void Admit(const control::Entry& entry, const control::Announcement& announcement,
             Done<Resident> done) override {
    const auto [at, is_new] = locals_.try_emplace(entry.sandbox);
    Local& local = at->second;
    if (is_new) local.resident = {entry.sandbox, control::IdentityOf(entry, entry.sandbox)};
    // Only root can have written an imposed sandbox's entry.
    if (entry.imposed) {
      local.pod_name = entry.owner.value("pod", "");
      local.entries = announcement.entries;
      local.addresses = announcement.addresses;
    }
    local.waiting.push_back(std::move(done));
    local.failures = 0;
    SwitchOnOrOff();
    Begin(local, absl::ZeroDuration());
  }

  void Forget(const std::string& sandbox) override {
    if (const auto gone = locals_.extract(sandbox)) {
      for (const Done<Resident>& done : gone.mapped().waiting)
        loop_.Post([done] { done(absl::CancelledError("the sandbox has ended")); });
    }
    claims_.KeepOnly(sandbox, {});
    sets_.Forget(sandbox);
    locator_.Forget(sandbox);
    loop_.Post(lifetime_.Guard([this] { SwitchOnOrOff(); }));
  }

  void ForgetAllBut(const std::vector<std::string>& live) override {
    std::set<std::string> spared(live.begin(), live.end());
    for (const auto& [sandbox, local] : locals_) spared.insert(sandbox);
    claims_.SpareOnly(std::move(spared));
  }

  void Locate(const std::string& local, const control::Address& address, bool afresh,
              Done<Location> done) override {
    if (pods_) return locator_.Locate(local, address, afresh, std::move(done));
    loop_.Post([done = std::move(done)] { done(Location()); });
  }

 private:
  void SwitchOnOrOff() {
    const bool is_active = is_needed_ || std::ranges::any_of(locals_, [](const auto& one) {
                             return !one.second.entries.empty();
                           });
    if (is_active == pods_.has_value()) return;
    active_.Renew();
    pods_.reset();
    if (is_active) {
      pods_.emplace(
          loop_, api_, "/api/v1/pods?fieldSelector=spec.nodeName=" + node_,
          [this](const std::string& uid, const Pod* /*before*/, const Pod* now) {
            PodChanged(uid, now);
          },
          [] {});
      CheckAPeerLater();
    }
    claims_.SetActive(is_active);
    for (auto& [sandbox, local] : locals_) {
      if (!is_active) local.pod.reset();
      Begin(local, absl::ZeroDuration());
    }
  }

  // It supersedes any attempt that is under way.
  void Begin(Local& local, absl::Duration delay) {
    local.round.Renew();
    loop_.After(delay, local.round.Guard([this, &local] { Identify(local); }));
  }

  // The registry has the pod's name, which the watch may still show an earlier pod under.
  void Identify(Local& local) {
    if (!pods_ || local.pod_name.empty() || local.pod) return Publish(local);
    const auto read = [this, &local](const absl::StatusOr<Pod>& pod) {
      if (!pod.ok()) return Finish(local, pod.status());
      if (pod->node != node_)
        return Finish(local, absl::NotFoundError("the pod by this name is on another node now"));
      const Pod* const watched = pods_->Find(pod->uid);
      local.pod = watched != nullptr ? *watched : *pod;
      Publish(local);
    };
    GetPod(api_, local.resident.identity.space, local.pod_name, local.round.Guard(read));
  }

  // InvalidArgument, as to try again would not help.
  static absl::Status Check(const Local& local) {
    const auto over = [](size_t most, const char* what) {
      return absl::InvalidArgumentError(absl::StrCat("the pod has over ", most, " ", what));
    };
    if (local.pod && local.pod->has_finished && !local.addresses.empty())
      return absl::InvalidArgumentError(
          "the pod has finished or been deleted, so it has no address");
    if (local.pod && local.pod->has_too_many_labels)
      return over(kMostLabelBytes, "bytes of labels; move some into annotations");
    if (local.addresses.size() > kMostPodAddresses)
      return over(kMostPodAddresses, "RDMA addresses; give it fewer");
    if (local.Selectors().size() > kMostFollowedSets)
      return over(kMostFollowedSets, "namespaces in rdma.peers; name fewer");
    return absl::OkStatus();
  }

  void Publish(Local& local) {
    const Resident before = local.resident;
    const std::string& sandbox = before.sandbox;
    if (local.pod) {
      local.resident.identity.job = local.pod->Job(before.identity.space);
      local.resident.identity.labels = local.pod->labels;
    }
    const absl::Status checked = Check(local);
    const bool publishes = checked.ok() && local.pod;
    const auto addresses = publishes ? local.addresses : std::vector<control::Address>();
    const auto left =
        std::make_shared<std::pair<size_t, absl::Status>>(addresses.size() + 1, checked);
    const auto one_done = local.round.Guard([this, &local, left](const absl::Status& status) {
      left->second.Update(status);
      if (--left->first == 0) Finish(local, left->second);
    });
    if (pods_) claims_.KeepOnly(sandbox, addresses);
    for (const control::Address& address : addresses)
      claims_.Claim({address, {}, local.resident, local.pod_name, local.pod->uid}, one_done);
    sets_.Follow(sandbox, checked.ok() ? local.Selectors() : std::set<std::string>(), one_done);
    if (local.is_admitted && local.resident != before)
      listener_->IdentityChanged(Resident(local.resident));
  }

  void Finish(Local& local, const absl::Status& status) {
    // The holder may have ended a moment ago, with its agent about to say so.
    constexpr int kRetriesOfAConflict = 3;
    if (absl::IsAlreadyExists(status) && local.failures++ < kRetriesOfAConflict)
      return Begin(local, absl::Milliseconds(700));
    // Nobody else would ask again after a failure that nobody waits for.
    if (status.ok()) {
      local.failures = 0;
    } else if (local.waiting.empty() && !absl::IsInvalidArgument(status)) {
      Begin(local, BackOff(local.failures++, status));
    }
    local.is_admitted |= status.ok();
    const bool reports = local.is_admitted && sets_.StateOf(local.resident.sandbox).ok();
    const Resident resident = local.resident;  // as a callback may forget the sandbox
    for (const Done<Resident>& done : std::exchange(local.waiting, {}))
      status.ok() ? done(resident) : done(status);
    if (reports) sets_.Report(resident.sandbox);
  }

  // A pod that has gone counts as finished, as any other agent would now withdraw its addresses.
  void PodChanged(const std::string& uid, const Pod* now) {
    for (auto& [sandbox, local] : locals_) {
      if (!local.pod || local.pod->uid != uid || (now != nullptr && *local.pod == *now)) continue;
      if (now != nullptr) local.pod = *now;
      local.pod->has_finished |= now == nullptr;
      // Each change costs writes and events, and a tenant may relabel as often as it likes.
      if (local.next_relabel <= loop_.Now())
        local.next_relabel = std::max(loop_.Now(), local.next_relabel + absl::Seconds(1));
      Begin(local, local.next_relabel - loop_.Now());
    }
  }

  // The agent of a dead node withdraws nothing, so those that follow its pods do. Each takes one
  // record at random, and needs no agreement with the others.
  void CheckAPeerLater() {
    loop_.After(UpTo(absl::Minutes(1)), active_.Guard([this] {
      CheckAPeerLater();
      std::vector<const Record*> all = sets_.AllPods();
      std::erase_if(all, [&](const Record* record) { return record->IsOn(node_); });
      if (!all.empty() && IsCurrent()) CheckPeer(*all[AnyBelow(all.size())]);
    }));
  }

  void CheckPeer(const Record& record) {
    AskIfHolderLives(api_, record, active_.Guard([this, record](const absl::StatusOr<bool>& lives) {
      if (lives.value_or(true)) return;
      for (const Record* other : sets_.AllPods()) {
        if (other->nodes == record.nodes) claims_.Evict(other->address);
      }
    }));
  }

  Loop& loop_;
  AsyncApi& api_;
  const std::string node_;
  Listener* listener_ = nullptr;
  bool is_needed_ = false;
  std::map<std::string, Local> locals_;
  Claims claims_;
  FollowedSets sets_;
  Locator locator_;
  std::optional<Mirror<Pod>> pods_;  // this node's, while it is active
  Lifetime active_;
  Lifetime lifetime_;
};

}  // namespace

std::unique_ptr<LeaseDirectory> LeaseDirectory::Make(Loop& loop, AsyncApi& api, Settings settings) {
  return std::make_unique<Leases>(loop, api, std::move(settings));
}

}  // namespace rdmashim::agent
