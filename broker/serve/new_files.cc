#include "broker/serve/new_files.h"

#include <fcntl.h>

#include <filesystem>

#include "absl/strings/str_cat.h"

namespace rdmashim::broker {

void OpenFile(const Call& call, const std::optional<sandbox::LandlockRuleset>& landlock) {
  constexpr int kPassed =
      O_ACCMODE | O_APPEND | O_TRUNC | O_NONBLOCK | O_SYNC | O_DIRECT | O_NOATIME;
  const auto flags = static_cast<int>(call.operand);

  // Only the name is taken from the program's fd. It is looked up afresh, under the rules.
  std::error_code error;
  const std::string path = std::filesystem::read_symlink(
      absl::StrCat("/proc/", call.notification.thread, "/fd/", call.fd), error);
  if (!landlock) return call.Reply(-EACCES);
  UniqueFd file;
  const Result result = call.AsCaller([&]() -> Result {
    const UniqueFd found = !error ? landlock->FindNewFile(path) : UniqueFd();
    if (!found) return -EACCES;
    file = UniqueFd(
        open(absl::StrCat("/proc/self/fd/", found.get()).c_str(), (flags & kPassed) | O_CLOEXEC));
    return file ? 0 : -errno;
  });
  if (result != 0) {
    call.Reply(result);
  } else {
    call.listener->ReplyWithFd(call.notification.id, file.get(), (flags & O_CLOEXEC) != 0);
  }
}

}  // namespace rdmashim::broker
