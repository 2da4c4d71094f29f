#include "control/state_folders.h"

#include <fcntl.h>
#include <sys/file.h>

#include <filesystem>

#include "absl/strings/str_cat.h"

namespace rdmashim::control {

std::string ExecFile(const std::string& folder, pid_t runtime) {
  return absl::StrCat(folder, "/exec-", runtime, ".json");
}

absl::StatusOr<UniqueFd> LockFolder(const std::string& folder) {
  UniqueFd lock(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (lock && flock(lock.get(), LOCK_SH) == 0) return lock;
  return absl::ErrnoToStatus(errno, "cannot lock " + folder);
}

bool AwaitUnlocked(const std::string& folder, int seconds) {
  const UniqueFd lock(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  for (int waits = 100 * seconds; lock && flock(lock.get(), LOCK_EX | LOCK_NB) != 0; --waits) {
    if (waits == 0) return false;
    usleep(10'000);
  }
  return true;
}

void RemoveFolder(const std::string& folder) {
  std::error_code ignored;
  std::filesystem::remove_all(folder, ignored);
}

}  // namespace rdmashim::control
