#include "broker/state/change_plan.h"

#include "absl/strings/str_cat.h"
#include "broker/state/configure.h"

namespace rdmashim::broker {
namespace {

std::string LogOf(const Generation& generation) {
  return generation.config.layers().settings().audit_file();
}

absl::Status CheckPossible(const ChangePlan::Step& step) {
  // The filter traps NVIDIA's ioctls only if it was made for a GPU.
  if (step.after->config.grant.gpus.reachable() && !step.member->start->grant.gpus.reachable()) {
    return absl::FailedPreconditionError(
        "it began without a GPU and cannot be given one; keep gpu.devices = [], or start it again");
  }
  const std::string log = LogOf(*step.after);
  if (log.empty() || log == LogOf(*step.before)) return absl::OkStatus();
  if (!audit::Destination::IsInherited(log)) return audit::Destination::Check(log);
  return absl::FailedPreconditionError(absl::StrCat(
      "audit.file cannot become ", log, " after the start; log to a file or to syslog"));
}

}  // namespace

bool ChangePlan::Step::Changes(policy::Key key) const {
  const auto lists = [key](const Generation& generation) {
    std::vector<policy::Value> values;
    for (const policy::Layer& layer : generation.config.layers().all()) {
      if (Bounds(layer, key)) values.push_back(layer.policy[key]);
    }
    return values;
  };
  return !std::ranges::equal(lists(*before), lists(*after), [](const auto& one, const auto& other) {
    return one.self == other.self && one.addresses.ranges() == other.addresses.ranges() &&
           one.numbers.ranges() == other.numbers.ranges();
  });
}

absl::Status ChangePlan::AddStep(const std::shared_ptr<Member>& root, Member& member,
                                 policy::PolicyFiles files) {
  absl::StatusOr<Config> config = Reconfigure(*member.start, std::move(files));
  if (!config.ok()) return config.status();
  steps_.emplace(member.id,
                 Step{root, &member, member.Current(),
                      member.Prepare(std::make_shared<const Config>(*std::move(config)))});
  return absl::OkStatus();
}

absl::Status ChangePlan::Add(const std::shared_ptr<Member>& root, policy::PolicyFiles files) {
  absl::Status status = AddStep(root, *root, std::move(files));
  if (status.ok()) status = CheckPossible(steps_.at(root->id));
  for (const Member::Nested& nested : root->nested) {
    if (!status.ok()) break;
    // Its own layers are not read again, or the job could make a change fail.
    const Config& outer = steps_.at(nested.outer == 0 ? root->id : nested.outer).after->config;
    std::vector<policy::Layer> layers = outer.layers().all();
    layers.insert(layers.end(), nested.own_layers.begin(), nested.own_layers.end());
    policy::PolicyFiles own = outer.files;
    own.layers = policy::Layers(std::move(layers));
    std::ranges::copy(nested.member->start->files.fingerprints,
                      std::back_inserter(own.fingerprints));
    status = AddStep(root, *nested.member, std::move(own));
  }
  return status;
}

absl::Status ChangePlan::OpenLogs() {
  for (auto& [id, step] : steps_) {
    if (step.member != step.root.get() || LogOf(*step.after) == LogOf(*step.before)) continue;
    absl::StatusOr<std::optional<audit::Destination>> log =
        audit::OpenAuditLog(step.after->config.layers().settings());
    if (!log.ok()) return log.status();
    step.log = *std::move(log);
  }
  return absl::OkStatus();
}

void ChangePlan::Commit() {
  for (auto& [id, step] : steps_) {
    const Config& config = step.after->config;
    step.member->common.ledger.CountAlso(config.layers(), config.collects_all_needs());
    for (const policy::KeyRow& row : policy::kKeys) {
      if (row.syntax.path_rule && step.Changes(row.key))
        step.member->common.given.changed_keys[static_cast<size_t>(row.key)] = true;
    }
    if (step.member == step.root.get()) {
      step.member->auditor->Change(config.files.hash, std::move(step.log),
                                   config.layers().settings());
    }
    step.member->Switch(step.after);
  }
}

bool ChangePlan::AwaitEarlierCalls() {
  const auto all_over = [this] {
    return std::ranges::none_of(
        steps_, [](const auto& item) { return item.second.member->HasEarlierCalls(); });
  };
  for (int milliseconds = 0; milliseconds < 5000 && !all_over(); ++milliseconds) usleep(1000);
  return all_over();
}

const ChangePlan::Step& ChangePlan::StepOf(uint64_t member) const {
  const auto found = steps_.find(member);
  return (found == steps_.end() ? steps_.begin() : found)->second;
}

}  // namespace rdmashim::broker
