#include "audit/replay.h"

#include <sys/stat.h>

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/files.h"
#include "base/status_macros.h"
#include "policy/explain.h"
#include "policy/path_settings.h"
#include "policy/reader.h"
#include "policy/types.h"

namespace rdmashim::audit {
namespace {

using policy::Layer;
using policy::Layers;

class Replay : public NeedVisitor {
 public:
  Replay(Layers layers, const LogQuery& query)
      : layers_(std::move(layers)), hosts_(Exists(query.hosts) ? query.hosts : "") {}

  absl::Status Begin(const Tenant& tenant) override {
    sandboxes_ += tenant.sandboxes;
    unsummarized_ += tenant.unsummarized;
    unfinished_ += tenant.unfinished;
    torn_summaries_ += tenant.torn_summaries;
    return absl::OkStatus();
  }

  void Add(const LoggedNeed& logged) override {
    policy::Need need = logged.need;
    if (need.probe) return;
    if (policy::RowOf(need.key).IsFixed()) {
      // Only observation lets such a command run.
      if (!logged.refused && !logged.IsAcceptedBy(layers_.combined()))
        Count(logged, need, logged.reason);
      return;
    }
    if (logged.left_out) {
      if (!AllowsAllOfItsKind(need)) unjudged_.insert(policy::NameOf(need.key));
      return;
    }
    // The log may be of a run that had this map already.
    if (const policy::Value* map = policy::MapBefore(layers_.enforced(), need);
        map != nullptr && !policy::Gives(*map, static_cast<uint8_t>(need.value)))
      need.value = policy::Mapped(*map, static_cast<uint8_t>(need.value));
    const bool needs_line = logged.unlisted && !hosts_.empty();
    if (needs_line) need.job = false;
    if (logged.firmware) need.refused_by = layers_.Refusing(need) & layers_.JudgingFirmware();
    if (layers_.Allows(need)) return;
    std::string reason = policy::Explain(layers_, need);
    if (needs_line && layers_.Allows(logged.need)) {
      absl::StrAppend(&reason, "; \"job\" would have it if ", hosts_, " did");
    } else if (logged.need.job) {
      absl::StrAppend(&reason, "; it is on one of the job's nodes, which \"job\" stands for");
    }
    Count(logged, need, reason);
  }

  absl::StatusOr<Replayed> Run(const LogQuery& query) {
    ASSIGN_OR_RETURN(const LogTotals totals, VisitLoggedNeeds(query, *this));
    Replayed replayed = {{{"commands", totals.commands},
                          {"has_allowed_commands", totals.has_allowed_commands},
                          {"summaries", totals.summaries},
                          {"sandboxes", sandboxes_},
                          {"unsummarized", unsummarized_},
                          {"unfinished", unfinished_},
                          {"torn_summaries", torn_summaries_},
                          {"left_out", unjudged_}},
                         {}};
    replayed.report.update(totals.reading.ToJson());
    Json& listed = replayed.report["would_refuse"] = Json::array();
    for (auto& [key, refusal] : refusals_) listed.push_back(std::move(refusal.json));
    replayed.report["not_listed"] = not_listed_;

    if (const absl::Status read = totals.reading.CheckAllRead(); !read.ok())
      replayed.doubts.emplace_back(read.message());
    if (torn_summaries_ != 0) replayed.doubts.push_back(TornSummariesText(torn_summaries_));
    for (const std::string& key : unjudged_) replayed.doubts.push_back(LeftOutText(key));
    return replayed;
  }

 protected:
  Layers layers_;

 private:
  struct Refusal {  // NOLINT(bugprone-exception-escape): moving a Json does not throw
    Json json;
    uint64_t level = 0;
    uint64_t count = 0;
  };

  [[nodiscard]] bool AllowsAllOfItsKind(const policy::Need& need) const {
    return std::ranges::all_of(layers_.all(), [&](const Layer& layer) {
      const policy::Value& value = layer.policy[need.key];
      return value.unbounded ||
             (need.job && std::ranges::count(value.entries, policy::kJobPeers) != 0);
    });
  }

  void Count(const LoggedNeed& logged, const policy::Need& need, const std::string& reason) {
    constexpr size_t kMostListed = 10'000;
    const bool is_level = policy::RowOf(need.key).IsLimit();
    const Layer* const layer = layers_.Deciding(need);
    const std::string file = layer == nullptr ? "" : layer->path;
    const std::string key =
        absl::StrCat(policy::NameOf(need.key), " ", is_level ? "" : policy::ValueOf(need), " ",
                     logged.command, " ", file, " ", logged.reason);
    if (refusals_.size() == kMostListed && !refusals_.contains(key)) {
      not_listed_ += logged.count;
      return;
    }
    Refusal& refusal = refusals_[key];
    // The highest level beyond a limit says how far to raise that limit.
    if (refusal.json.is_null() || (is_level && need.value > refusal.level)) {
      refusal.level = need.value;
      refusal.json = {{"command", logged.command},
                      {"rule", policy::NameOf(need.key)},
                      {"value", policy::ValueOf(need)},
                      {"reason", reason},
                      {"file", file}};
    }
    refusal.json["count"] = refusal.count += logged.count;
  }

  const std::string hosts_;  // empty if there is no such file
  uint64_t sandboxes_ = 0;
  uint64_t unsummarized_ = 0;
  uint64_t unfinished_ = 0;
  uint64_t torn_summaries_ = 0;
  uint64_t not_listed_ = 0;
  std::set<std::string> unjudged_;
  std::map<std::string, Refusal> refusals_;
};

// Stands for the jobs' own policies, which are theirs to get right.
Layer AnyJob() {
  Layer job = {Layer::Kind::kJob, "", policy::Policy::AllowingAll()};
  job.policy[policy::Key::kAccept].number = UINT32_MAX;
  return job;
}

class ReplayByTenant : public Replay {
 public:
  ReplayByTenant(std::vector<Layer> common, std::string folder, const LogQuery& query)
      : Replay(Layers({AnyJob()}), query), common_(std::move(common)), folder_(std::move(folder)) {}

  absl::Status Begin(const Tenant& tenant) override {
    std::vector<Layer> layers = common_;
    for (size_t kind = 0; kind < tenant.names.size(); ++kind) {
      const std::string& name = tenant.names[kind];
      if (name.empty()) continue;
      const std::string both = absl::StrCat(policy::kTenantKinds[kind], "/", name);
      const std::string path = absl::StrCat(folder_, "/", both, ".toml");
      // A link that leads nowhere would stop the tenant's jobs, and so is an error here too.
      if (struct stat status{};
          !CanNameFile(name) || (lstat(path.c_str(), &status) != 0 && errno == ENOENT)) {
        constexpr size_t kMostNamed = 1000;
        if (without_file.size() < kMostNamed) without_file.insert(both);
        continue;
      }
      ASSIGN_OR_RETURN(Layer layer, ReadLayer(Layer::Kind::kTenant, path));
      layers.push_back(std::move(layer));
      with_file.insert(both);
    }
    if (layers.size() == common_.size()) under_no_file += tenant.sandboxes;
    layers.push_back(AnyJob());
    layers_ = Layers(std::move(layers));
    return Replay::Begin(tenant);
  }

  void Add(const LoggedNeed& logged) override {
    has_refused_commands |= logged.refused;
    if (!logged.refused) Replay::Add(logged);
  }

  std::set<std::string> with_file;
  std::set<std::string> without_file;
  uint64_t under_no_file = 0;  // sandboxes
  bool has_refused_commands = false;

 private:
  const std::vector<Layer> common_;
  const std::string folder_;
};

}  // namespace

absl::StatusOr<Layer> ReadLayer(Layer::Kind kind, const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, policy::ReadPolicyText(path));
  ASSIGN_OR_RETURN(policy::Policy policy, policy::ParsePolicy(text, path));
  if (const absl::Status status = policy::ResolvePeers(policy, std::nullopt); !status.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat(path, ": rdma.peers names nodes, and ", status.message()));
  }
  return Layer{kind, path, std::move(policy)};
}

absl::StatusOr<Replayed> ReplayLogs(const Layers& layers, const LogQuery& query) {
  return Replay(layers, query).Run(query);
}

absl::StatusOr<Replayed> ReplayLogsByTenant(const std::vector<Layer>& common,
                                            const std::string& folder, LogQuery query) {
  for (size_t kind = 0; kind < query.kinds.size(); ++kind)
    query.kinds[kind] = Exists(absl::StrCat(folder, "/", policy::kTenantKinds[kind], "/"));
  if (query.kinds.none()) {
    return absl::NotFoundError(
        absl::StrCat(folder, " has no folder named ", absl::StrJoin(policy::kTenantKinds, " or "),
                     "; give --tenants the folder above those, as ", policy::kTenantFolder, " is"));
  }
  ReplayByTenant replay(common, folder, query);
  ASSIGN_OR_RETURN(Replayed replayed, replay.Run(query));
  replayed.report.update({{"tenants", replay.with_file},
                          {"tenants_without_file", replay.without_file},
                          {"sandboxes_without_file", replay.under_no_file},
                          {"has_refused_commands", replay.has_refused_commands}});
  if (const uint64_t lost = replayed.report["lost"]; lost != 0)
    replayed.doubts.push_back(LostText(lost));
  if (replay.with_file.empty()) {
    replayed.doubts.push_back(absl::StrCat(
        "no record's owner has a file in ", folder,
        "; name each KIND/NAME.toml as the records' fields have it, in the same case"));
  }
  return replayed;
}

}  // namespace rdmashim::audit
