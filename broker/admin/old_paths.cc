#include "broker/admin/old_paths.h"

#include "broker/rdma/objects/describe.h"
#include "broker/rdma/shown_gids.h"
#include "policy/types.h"

namespace rdmashim::broker {
namespace {

using policy::Key;

bool ChangesSetting(const ChangePlan::Step& step, Key key) {
  return step.before->config.layers().enforced()[key].entries !=
         step.after->config.layers().enforced()[key].entries;
}

// `gids` is the port's table under the new settings.
std::optional<Key> SettingAgainst(const policy::Policy& settings, const Qp& qp,
                                  const std::optional<GidTable>& gids) {
  const verbs::Path& path = *qp.settings.path;
  const control::PathValues asked = qp.asked.value_or(control::PathValues::Of(path));
  if (path.is_global) {
    const bool has_source =
        gids ? gids->chosen.ok() && qp.source && qp.source->gid == gids->chosen->gid
             : asked.gid_index == path.sgid_index;
    if (!has_source) return Key::kSetGid;
    const auto map = path.only_dscp ? policy::MappedWithoutEcn : policy::Mapped;
    const unsigned ecn = path.only_dscp ? 3 : 0;
    if ((map(settings[Key::kSetTrafficClass], asked.traffic_class.value_or(0)) | ecn) !=
        (path.traffic_class | ecn))
      return Key::kSetTrafficClass;
  }
  if (policy::Mapped(settings[Key::kSetServiceLevel], asked.service_level) != path.service_level)
    return Key::kSetServiceLevel;
  return std::nullopt;
}

void AddOldPathsOf(QpTable& table, const ChangePlan& plan, control::Changed& changed) {
  QpDescriber describer(table.device());
  std::map<std::pair<uint64_t, unsigned>, std::optional<GidTable>> gids;  // by member and port
  for (const auto& [handle, qp] : table.All()) {
    if (!qp.IsConnected()) continue;
    const NeedsContext& context = plan.StepOf(qp.owner->member).after->needs_context;
    if (!qp.asked && !context.sets_paths) continue;
    const auto [found, is_new] = gids.try_emplace({qp.owner->member, qp.settings.path->port});
    if (is_new) found->second = GidTableIn(context, table.device(), qp.settings.path->port, false);
    if (const std::optional<Key> key = SettingAgainst(context.layers.enforced(), qp, found->second))
      changed.old_paths.emplace_back(describer.Describe(qp)).rule = policy::NameOf(*key);
  }
}

}  // namespace

void AddOldPaths(Resources& resources, const ChangePlan& plan, control::Changed& changed) {
  for (const std::shared_ptr<QpTable>& table : resources.qps.All())
    AddOldPathsOf(*table, plan, changed);
  const auto changes = [&](Key key) {
    return std::ranges::any_of(
        plan.steps(), [key](const auto& item) { return ChangesSetting(item.second, key); });
  };
  if (changes(Key::kSetTrafficClass) &&
      std::ranges::any_of(resources.cm_ids.connected.All(),
                          [](const auto& item) { return item.second.iwarp; }))
    changed.warnings.emplace_back("its iWARP connections and listeners keep their traffic classes");
  if (std::ranges::any_of(policy::kPathSettings, changes) &&
      (resources.given.Under(Key::kQpTypes) & policy::kUnconnectedTypes) != 0)
    changed.warnings.emplace_back("its address handles and unconnected QPs keep their paths");
  if (changes(Key::kSetGid) && !resources.sessions.All().empty()) {
    changed.warnings.emplace_back(
        "a process that has read a GID before may still give that one to its peers, and would not "
        "reach them; start the job again if its address has changed");
  }
}

}  // namespace rdmashim::broker
