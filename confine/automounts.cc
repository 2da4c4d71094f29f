#include "confine/automounts.h"

#include <fcntl.h>

#include <algorithm>
#include <future>

#include "base/path.h"
#include "base/threads.h"

namespace rdmashim::confine {

Automounts HoldAutomounts(const std::vector<host::Mount>& mounts,
                          const std::vector<std::string>& hidden) {
  // Side by side, and not for ever: a server that is down must not stop a job that never uses it.
  constexpr std::chrono::seconds kTimeout(10);
  std::vector<std::pair<std::string, std::future<UniqueFd>>> pending;
  for (const host::Mount& mount : mounts) {
    const std::string point = mount.point;
    const auto is_above = [&](const std::string& path) { return IsWithin(path, ParentOf(point)); };
    // systemd leaves these unmounted on purpose, as FAT does not survive a crash well.
    const bool is_firmware = point == "/boot" || point == "/efi";
    if (!mount.IsDirectAutomount() || is_firmware || std::ranges::none_of(hidden, is_above))
      continue;
    const auto task = std::make_shared<std::packaged_task<UniqueFd()>>(
        [point] { return UniqueFd(open(point.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC)); });
    std::future<UniqueFd> result = task->get_future();
    if (StartDetached([task] { (*task)(); })) pending.emplace_back(point, std::move(result));
  }
  const auto deadline = std::chrono::steady_clock::now() + kTimeout;
  Automounts automounts;
  for (auto& [point, result] : pending) {
    if (result.wait_until(deadline) == std::future_status::ready) {
      automounts.held.push_back(result.get());
    } else {
      automounts.unanswered.push_back(point);
    }
  }
  return automounts;
}

}  // namespace rdmashim::confine
