#include "broker/state/change_plan.h"

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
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
    const auto owners = [](policy::Value value) {
      std::erase_if(value.entries, std::not_fn(policy::NamesOwners));
      return value.entries;
    };
    return one.self == other.self && owners(one) == owners(other) &&
           one.addresses.ranges() == other.addresses.ranges() &&
           one.numbers.ranges() == other.numbers.ranges();
  });
}

absl::Status ChangePlan::AddStep(const std::shared_ptr<Member>& root,
                                 const std::shared_ptr<Member>& member, policy::PolicyFiles files) {
  const std::shared_ptr<Generation> before = member->Current();
  ASSIGN_OR_RETURN(Config config, Reconfigure(*member->start, std::move(files),
                                              views_ == Views::kKept ? &before->config : nullptr));
  steps_.emplace(member->id,
                 Step{root, member, before,
                      member->Prepare(std::make_shared<const Config>(std::move(config)))});
  return absl::OkStatus();
}

absl::Status ChangePlan::Add(const std::shared_ptr<Member>& root, policy::PolicyFiles files) {
  RETURN_IF_ERROR(AddStep(root, root, std::move(files)));
  RETURN_IF_ERROR(CheckPossible(steps_.at(root->id)));
  for (const auto& launch : root->resources.launches.In(*root)) {
    // A launch's own layers are not read again, or the job could make a change fail.
    const Config& outer = steps_.at(launch->outer == 0 ? root->id : launch->outer).after->config;
    std::vector<policy::Layer> layers = outer.layers().all();
    policy::PolicyFiles own = outer.files;
    for (const policy::Layer& layer : launch->own_layers) {
      layers.push_back(layer);
      own.known_texts.insert(layer.hash);
    }
    own.layers = policy::Layers(std::move(layers));
    own.known_paths.merge(std::set(launch->member->start->files.known_paths));
    RETURN_IF_ERROR(AddStep(root, launch->member, std::move(own)));
  }
  return absl::OkStatus();
}

absl::Status ChangePlan::OpenLogs() {
  for (auto& [id, step] : steps_) {
    if (step.member != step.root || LogOf(*step.after) == LogOf(*step.before)) continue;
    ASSIGN_OR_RETURN(step.log, audit::OpenAuditLog(step.after->config.layers().settings()));
  }
  return absl::OkStatus();
}

void ChangePlan::Commit() {
  for (auto& [id, step] : steps_) {
    const Config& config = step.after->config;
    step.member->resources.ledger.CountAlso(config.layers(), config.collects_all_needs());
    for (const policy::KeyRow& row : policy::kKeys) {
      if (row.syntax.path_rule && row.IsRule() && step.Changes(row.key))
        step.member->resources.given.changed_keys[static_cast<size_t>(row.key)] = true;
    }
    if (step.member == step.root) {
      step.member->auditor->Change(config.files.hash, std::move(step.log),
                                   config.layers().settings());
    }
    step.member->Switch(step.after);
  }
}

bool ChangePlan::AwaitEarlierCalls() {
  // Longer than a connect waits for the agent.
  const absl::Time deadline = absl::Now() + absl::Seconds(10);
  return std::ranges::all_of(
      steps_, [&](const auto& item) { return item.second.member->AwaitEarlierCalls(deadline); });
}

}  // namespace rdmashim::broker
