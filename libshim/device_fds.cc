#include "libshim/device_fds.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "libshim/doorbell.h"
#include "libshim/settings.h"
#include "libshim/slot.h"

namespace rdmashim::shim {
namespace {

using protocol::Op;

void Remember(Process& process, int fd, protocol::FileInfo info) {
  ForgetQps(process, fd);
  process.gids.Forget(fd);
  process.files[static_cast<size_t>(fd)] = info;
  int highest = process.highest_fd;
  while (highest < fd && !process.highest_fd.compare_exchange_weak(highest, fd)) {
  }
}

}  // namespace

Result PassToBroker(DeviceFd& device, dev_t opened) {
  if (settings.stands_by) return -ENOTTY;
  struct stat status {};
  if (Syscall(SYS_fstat, device.fd, &status) != 0 || !S_ISCHR(status.st_mode)) return -ENOTTY;
  if (device.fd >= Process::kMostFds) return -EMFILE;
  if (const Result result = Process::Attach(device.process); result < 0) return result;

  Slot slot(*device.process);
  if (const Result result = slot.PassFds({device.fd}); result < 0) return result;
  if (const Result result = slot.Send(Op::kAdopt, device.fd, opened); result < 0) return result;
  device.info = slot.mailbox().file;
  Remember(*device.process, device.fd, device.info);
  return 0;
}

Result OpenNode(dev_t number, int flags) {
  Process* process = nullptr;
  if (const Result result = Process::Attach(process); result < 0) return result;
  // Mapping the window takes an fd for a moment. Left until the first command, that could fail
  // with EMFILE, which a program expects of open and not of an ioctl.
  if (const Result result = process->MapWindow(); result < 0) return result;
  Slot slot(*process);
  const Result fd = slot.Send(Op::kOpenNode, flags, number);
  if (fd >= 0 && fd < Process::kMostFds && slot.mailbox().file.tag != 0) {
    Remember(*process, static_cast<int>(fd), slot.mailbox().file);
  }
  return fd;
}

Result Resolve(int fd, DeviceFd& device) {
  device = {Process::Peek(), fd, {}};
  if (device.process != nullptr) device.info = device.process->File(fd);
  const Result tag = Syscall(SYS_fcntl, fd, F_GETSIG);
  if (tag > 0 && tag == device.info.tag) return 0;
  if (device.info.tag != 0) Forget(fd);  // it was closed behind the shim's back
  if (tag < 0) return tag;
  return tag == 0 ? -ENOTTY : PassToBroker(device);
}

void Replace(int fd, const UniqueFd& file) {
  const bool close_on_exec = (Syscall(SYS_fcntl, fd, F_GETFD) & FD_CLOEXEC) != 0;
  Syscall(SYS_dup3, file.get(), fd, close_on_exec ? O_CLOEXEC : 0);
}

void ForgetRange(unsigned first, unsigned last) {
  Process* process = Process::Peek();
  if (process == nullptr) return;
  const KeepErrno keep;
  // A vfork child shares this table, but closes only its own copies of the fds.
  if (process->pid != Syscall(SYS_getpid)) return;
  last = std::min(last, static_cast<unsigned>(process->highest_fd));
  for (unsigned fd = first; fd <= last; ++fd) {
    if (process->files[fd].exchange({}).tag == 0) continue;
    process->gids.Forget(static_cast<int>(fd));
    Slot(*process).Send(Op::kClose, static_cast<int>(fd));
  }
}

}  // namespace rdmashim::shim
