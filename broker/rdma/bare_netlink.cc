#include "broker/rdma/bare_netlink.h"

#include <fcntl.h>
#include <linux/netlink.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "absl/strings/str_cat.h"
#include "base/printable.h"
#include "confine/filter.h"

namespace rdmashim::broker {
namespace {

// Writes a netlink address to the caller through /proc/PID/mem, which stays with the address space
// that it was opened on. With a thread id, a late write could go to whichever process had that id
// by then. The price is that a read-only private page is written too, as the program could do for
// itself.
bool WriteAddress(const Call& call, uint64_t address, uint64_t size_address, uint32_t port) {
  const UniqueFd memory(
      open(absl::StrCat("/proc/", call.notification.thread, "/mem").c_str(), O_RDWR | O_CLOEXEC));
  const sockaddr_nl name = {AF_NETLINK, 0, port, 0};
  const socklen_t size = sizeof name;
  socklen_t room = 0;
  return pread(memory.get(), &room, sizeof room, static_cast<off_t>(size_address)) == sizeof room &&
         call.listener->IsPending(call.notification.id) &&
         pwrite(memory.get(), &name, std::min(room, size), static_cast<off_t>(address)) >= 0 &&
         pwrite(memory.get(), &size, sizeof size, static_cast<off_t>(size_address)) == sizeof size;
}

}  // namespace

Result BareNetlink::Place(const Call& call, int socket, bool close_on_exec) const {
  const pid_t thread = call.notification.thread;
  rlimit files{};
  if (first_fd_ == 0 || prlimit(thread, RLIMIT_NOFILE, nullptr, &files) != 0) return -EMFILE;
  for (int fd = first_fd_; fd < first_fd_ + confine::kNetlinkFds; ++fd) {
    if (!call.IsClosed(fd) || !call.listener->IsPending(call.notification.id)) continue;
    // The kernel gives no fd at or above the soft limit, but lets one stay there.
    const rlim_t needed = static_cast<rlim_t>(fd) + 1;
    const rlimit raised = {needed, std::max(files.rlim_max, needed)};
    const bool raises =
        files.rlim_cur < needed && prlimit(thread, RLIMIT_NOFILE, &raised, nullptr) == 0;
    const Result result = call.listener->AddFd(call.notification.id, socket, close_on_exec,
                                               SECCOMP_ADDFD_FLAG_SETFD, fd);
    if (raises) prlimit(thread, RLIMIT_NOFILE, &files, nullptr);
    return result;
  }
  return -EMFILE;
}

void BareNetlink::Give(const Call& call, int socket, uint32_t port, bool close_on_exec) {
  struct stat status {};
  fstat(socket, &status);
  MutexLock lock(mutex_);
  ports_[status.st_ino] = port;
  const Result fd = Place(call, socket, close_on_exec);
  lock.unlock();
  if (fd >= 0) return call.Reply(fd);
  Explain(call,
          "the broker cannot serve its netlink calls; do not lower `ulimit -Hn` inside the "
          "sandbox, and keep it dumpable");
  call.listener->ReplyWithFd(call.notification.id, socket, close_on_exec);
}

void BareNetlink::Forget(uint32_t port) {
  const MutexLock lock(mutex_);
  absl::erase_if(ports_, [port](const auto& item) { return item.second == port; });
}

void BareNetlink::Explain(const Call& call, const char* consequence) const {
  if (!call.listener->IsPending(call.notification.id)) return;
  const audit::Identity who = audit::Identity::Of(call.notification.thread);
  const std::string reason =
      absl::StrCat(Printable(who.program), " runs without librdmashim.so, so ", consequence);
  recorder_.Refuse(call, {ENODEV, reason}, {"netlink"});
}

void BareNetlink::Answer(const Call& call, const seccomp_data& data) {
  struct stat status {};
  uint32_t port = 0;
  const std::string link = absl::StrCat("/proc/", call.notification.thread, "/fd/", call.fd);
  if (stat(link.c_str(), &status) == 0 && S_ISSOCK(status.st_mode)) {
    const MutexLock lock(mutex_);
    if (const auto found = ports_.find(status.st_ino); found != ports_.end()) port = found->second;
  }
  if (port == 0) return call.ContinueUnless(0);

  bool served = true;
  switch (data.nr) {
    case SYS_bind:
    case SYS_connect:
      return call.Reply(0);
    case SYS_setsockopt:
      if (static_cast<int>(data.args[1]) == SOL_NETLINK) return call.Reply(0);
      break;
    case SYS_getsockname:
      served = WriteAddress(call, data.args[1], data.args[2], port);
      if (served) return call.Reply(0);
      break;
    case SYS_recvfrom:
      // The sender has no name, so the kernel leaves this in place, and sets only its size, to 0.
      served = data.args[4] == 0 || WriteAddress(call, data.args[4], data.args[5], 0);
      break;
    default:
      // recvmsg is how libnl and so libibverbs read, and they insist on the size.
      Explain(call, "it can use no device; `rdmashim doctor PROGRAM` says why");
  }
  if (!served)
    Explain(call,
            "its netlink calls need the broker to have ptrace access; set kernel.yama.ptrace_scope "
            "to 0");
  call.ContinueUnless(0);
}

}  // namespace rdmashim::broker
