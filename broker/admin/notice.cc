#include "broker/admin/notice.h"

#include <linux/major.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

#include <future>
#include <set>

#include "base/threads.h"

namespace rdmashim::broker {
namespace {

// A device or a netlink socket would take the write for a command of the broker's own.
bool IsStream(int fd, const struct stat& status) {
  int domain = 0;
  socklen_t size = sizeof domain;
  if (getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &size) == 0) return domain == AF_UNIX;
  if (!S_ISCHR(status.st_mode)) return S_ISFIFO(status.st_mode) || S_ISREG(status.st_mode);
  const unsigned kind = major(status.st_rdev);
  return kind == TTY_MAJOR || kind == UNIX98_PTY_SLAVE_MAJOR;
}

void WriteToEach(const std::vector<std::shared_ptr<Session>>& sessions, const std::string& line) {
  std::set<std::pair<dev_t, ino_t>> told;
  const auto tell = [&](const UniqueFd& fd) {
    struct stat status {};
    if (fstat(fd.get(), &status) != 0 || !told.emplace(status.st_dev, status.st_ino).second) return;
    const Interrupter interrupter;
    if (IsStream(fd.get(), status)) std::ignore = write(fd.get(), line.data(), line.size());
  };
  // The broker of a voluntary sandbox has the first process's stderr, and may be unable to copy it.
  tell(UniqueFd(dup(STDERR_FILENO)));
  for (const std::shared_ptr<Session>& session : sessions)
    tell(UniqueFd(syscall(SYS_pidfd_getfd, session->pidfd(), STDERR_FILENO, 0)));
}

}  // namespace

bool TellJob(Sessions& sessions, const std::string& line) {
  // On a thread of its own, as a stderr on the job's own file system can block for ever.
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> written = done->get_future();
  return StartDetached([all = sessions.All(), text = "rdmashim: " + line + "\n", done] {
           WriteToEach(all, text);
           done->set_value();
         }) &&
         written.wait_for(std::chrono::milliseconds(500)) == std::future_status::ready;
}

}  // namespace rdmashim::broker
