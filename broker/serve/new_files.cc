#include "broker/serve/new_files.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "base/printable.h"

namespace rdmashim::broker {
namespace {

// Through /proc the broker would open its own memory, and through /sys a device's settings.
bool IsOrdinaryFile(const UniqueFd& file) {
  struct stat status {};
  struct statfs system {};
  return fstat(file.get(), &status) == 0 && S_ISREG(status.st_mode) &&
         fstatfs(file.get(), &system) == 0 && system.f_type != PROC_SUPER_MAGIC &&
         system.f_type != SYSFS_MAGIC;
}

}  // namespace

void OpenFile(const Call& call, const Config& config, ProcessLabels& labels,
              const Recorder& recorder) {
  constexpr int kPassed =
      O_ACCMODE | O_APPEND | O_TRUNC | O_NONBLOCK | O_SYNC | O_DIRECT | O_NOATIME;
  const auto flags = static_cast<int>(call.operand);
  // Only the name is taken from the program's fd. It is looked up afresh, under the rules.
  std::error_code error;
  const std::string path = std::filesystem::read_symlink(
      absl::StrCat("/proc/", call.notification.thread, "/fd/", call.fd), error);
  if (!config.landlock || error) return call.Reply(-EACCES);
  const bool has_own_ruleset = labels.Of(call.notification.thread).nodes.has_value();

  UniqueFd file;
  std::string entry;  // if that is why it is refused
  const Result result = call.AsCaller([&]() -> Result {
    const confine::LandlockRuleset::NewFile found = config.landlock->FindNewFile(path);
    if (!found.fd) return -EACCES;
    if (has_own_ruleset || !IsOrdinaryFile(found.fd)) {
      entry = found.entry;
      return -EACCES;
    }
    file = UniqueFd(open(absl::StrCat("/proc/self/fd/", found.fd.get()).c_str(),
                         (flags & kPassed) | O_CLOEXEC));
    return file ? 0 : -errno;
  });
  if (result == 0) {
    return call.listener->ReplyWithFd(call.notification.id, file.get(), (flags & O_CLOEXEC) != 0);
  }
  if (!entry.empty()) {
    const std::string reason = absl::StrCat(
        Printable(entry),
        " appeared or was mounted after the sandbox began, so only its ordinary "
        "files open, and only for a process with no Landlock ruleset of its own; have it there "
        "before the start");
    recorder.Refuse(call, {EACCES, reason}, {"open", {{"path", Printable(path)}}});
  }
  call.Reply(result);
}

}  // namespace rdmashim::broker
