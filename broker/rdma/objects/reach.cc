#include "broker/rdma/objects/reach.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/proc_folder.h"
#include "base/threads.h"

namespace rdmashim::broker {

ContextFiles::ContextFiles(Ledger& ledger, absl::FunctionRef<bool(pid_t)> is_in_sandbox)
    : ledger_(ledger) {
  std::vector<LiveContext> missing;
  for (LiveContext& context : ledger_.AllContexts()) {
    files_[context.channel.get()] = context.fd;
    if (!context.fd) missing.push_back(std::move(context));
  }
  if (missing.empty()) return;
  ForEachNumber("/proc", [&](pid_t process) {
    if (!missing.empty() && is_in_sandbox(process)) Recover(process, missing);
  });
}

ContextFiles::~ContextFiles() {
  for (const SharedFd& fd : recovered_) ledger_.Unwatch(fd);
}

void ContextFiles::Recover(pid_t process, std::vector<LiveContext>& missing) {
  const std::string folder = absl::StrCat("/proc/", process);
  const UniqueFd pidfd(syscall(SYS_pidfd_open, process, 0));
  ForEachNumber((folder + "/fd").c_str(), [&](int number) {
    // The name comes first, as a stat could wait for ever on a file system of the program's own.
    std::error_code error;
    const std::string path =
        std::filesystem::read_symlink(absl::StrCat(folder, "/fd/", number), error);
    if (!absl::StrContains(path, "/infiniband/uverbs")) return;
    UniqueFd taken(syscall(SYS_pidfd_getfd, pidfd.get(), number, 0));
    struct statx status {};
    if (!taken) return;
    if (statx(taken.get(), "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE, &status) != 0 ||
        !S_ISCHR(status.stx_mode)) {
      // Closing such a file could wait for ever too.
      std::ignore = StartDetached([foreign = taken.release()] { close(foreign); });
      return;
    }
    const auto fd = std::make_shared<const UniqueFd>(std::move(taken));
    // Another driver could answer as an owner does. Only uverbs refuses the next probe as it does.
    const verbs::Vendor* vendor = Uverbs::FindVendor(fd->get());
    if (vendor == nullptr) return;
    const auto found = std::ranges::find_if(missing, [&](const LiveContext& context) {
      return Uverbs{fd->get(), vendor->driver}.Owns(context.channel->get());
    });
    if (found == missing.end()) return;
    ledger_.Watch(fd, vendor->driver);
    recovered_.push_back(fd);
    files_[found->channel.get()] = fd;
    missing.erase(found);
  });
}

SharedFd ContextFiles::Of(const SharedFd& channel) const {
  const auto found = files_.find(channel.get());
  return found == files_.end() ? nullptr : found->second.lock();
}

bool HasGone(const SharedFd& channel, int milliseconds) {
  pollfd state = {channel->get(), 0, 0};
  return poll(&state, 1, milliseconds) == 1;
}

}  // namespace rdmashim::broker
