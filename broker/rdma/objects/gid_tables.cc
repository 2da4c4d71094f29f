#include "broker/rdma/objects/gid_tables.h"

#include <fcntl.h>

#include "absl/strings/str_cat.h"
#include "broker/rdma/uverbs/uverbs.h"
#include "host/nodes.h"

namespace rdmashim::broker {

std::optional<GidTable> GidTables::Of(const host::RdmaDevice& device, unsigned port,
                                      const Asker& asker) {
  constexpr std::chrono::milliseconds kLongestWithoutChoice(50);
  constexpr size_t kMostSettings = 64;
  const std::pair id(device.inode, port);
  const std::vector<std::string>& setting = asker.chooser.setting.entries;
  MutexLock lock(mutex_);
  if (!ports_.contains(id)) {
    const host::RdmaDevice present = host::AsNamedNow(device);
    // A program can name any port.
    if (!Exists(absl::StrCat(present.folder, "/ports/", port))) return std::nullopt;
    const UniqueFd node(
        open(absl::StrCat(host::kNodeFolder, "/", device.node).c_str(), O_RDWR | O_CLOEXEC));
    ports_[id] = {tenancy::IsRoce(present, port), node ? Uverbs::FindVendor(node.get()) : nullptr};
  }
  const KnownPort& known = ports_[id];
  if (!known.is_roce) return std::nullopt;
  const bool keeps_host_indexes = KeepsHostIndexes(asker.layers, known);
  const auto found = known.by_setting.find(setting);
  Choice choice = found == known.by_setting.end() ? Choice() : found->second;
  lock.unlock();

  const bool stands =
      choice.chosen.ok()
          ? asker.chooser.may_use(choice.chosen->gid) && asker.is_current(*choice.chosen)
          : asker.only_looks && tenancy::Clock::now() - choice.made < kLongestWithoutChoice;
  if (!stands) {
    choice.chosen = asker.chooser.On(host::AsNamedNow(device), port, choice.last);
    choice.made = tenancy::Clock::now();
    if (choice.chosen.ok()) choice.last = choice.chosen->gid;
    lock.lock();
    auto& by_setting = ports_[id].by_setting;
    if (by_setting.size() >= kMostSettings) by_setting.clear();
    by_setting[setting] = choice;
    lock.unlock();
    has_chosen_();
  }
  return GidTable{std::move(choice.chosen), keeps_host_indexes};
}

bool GidTables::HasMoved(const policy::Layers& layers, unsigned port, unsigned host_index) {
  const MutexLock lock(mutex_);
  bool has_moved = false;
  for (const auto& [id, known] : ports_) {
    const auto found = known.by_setting.find(layers.enforced()[policy::Key::kSetGid].entries);
    if (id.second != port || found == known.by_setting.end() || !found->second.chosen.ok() ||
        found->second.chosen->index != host_index)
      continue;
    if (KeepsHostIndexes(layers, known)) return false;
    has_moved = host_index >= policy::kSetGidIndexes;
  }
  return has_moved;
}

host::Route GidTables::RouteTo(const verbs::Gid& peer) {
  const MutexLock lock(mutex_);
  return host::FindRouteOn(routes_, peer);
}

}  // namespace rdmashim::broker
