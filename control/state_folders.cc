#include "control/state_folders.h"

#include <fcntl.h>
#include <sys/file.h>

#include "absl/strings/str_cat.h"
#include "base/files.h"

namespace rdmashim::control {
namespace {

constexpr const char* kMark = "/sandbox.json";

}  // namespace

UniqueFd OpenStateFolder(const std::string& folder) {
  return UniqueFd(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

bool AwaitUnlocked(const std::string& folder, int seconds) {
  const UniqueFd lock = OpenStateFolder(folder);
  for (int waits = 100 * seconds; lock && flock(lock.get(), LOCK_SH | LOCK_NB) != 0; --waits) {
    if (waits == 0) return false;
    usleep(10'000);
  }
  return true;
}

absl::Status MarkServing(const std::string& folder, const std::string& sandbox_id,
                         const Json& owner) {
  Json mark = {{"version", 1}, {"sandbox", sandbox_id}};
  mark.update(owner);
  return WritePrivateFile(folder + kMark, Dump(mark));
}

void MarkEnded(const std::string& folder) { unlink((folder + kMark).c_str()); }

Json DeadSandboxes() {
  Json dead = Json::array();
  for (const std::string& name : ListFolder(kStateRoot)) {
    const std::string folder = absl::StrCat(kStateRoot, "/", name);
    // In this order, as a broker that ends in good order removes the mark before it lets go.
    if (!AwaitUnlocked(folder, 0)) continue;
    Json mark = Json::parse(ReadAttribute(folder + kMark), nullptr, false);
    if (mark.is_object()) dead.push_back(std::move(mark));
  }
  return dead;
}

}  // namespace rdmashim::control
