#include "libshim/gpu_client.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <atomic>
#include <cstring>

#include "base/proc_folder.h"
#include "base/signals.h"
#include "dmabuf/abi.h"
#include "libshim/device_fds.h"
#include "libshim/gpu_strict.h"
#include "libshim/report.h"
#include "libshim/settings.h"
#include "libshim/slot.h"
#include "libshim/user_memory.h"
#include "nvidia/escapes.h"
#include "nvidia/strict_table.h"

namespace rdmashim::shim {
namespace {

using nvidia::Escape;
using protocol::Op;

// -1 if it is no NVIDIA node.
int NvidiaMinor(int fd) {
  struct stat status {};
  const bool nvidia = Syscall(SYS_fstat, fd, &status) == 0 && S_ISCHR(status.st_mode) &&
                      major(status.st_rdev) == nvidia::kNvidiaMajor;
  return nvidia ? static_cast<int>(minor(status.st_rdev)) : -1;
}

// The real ioctl, which goes on once the broker has read its argument.
Result SendInspected(Slot& slot, int fd, uint32_t request, void* argument) {
  const auto address = reinterpret_cast<uintptr_t>(argument);
  Result result = slot.Send(Op::kGpu, fd, address, request);
  if (result != -protocol::kAsksForMemory) return result;
  const UniqueFd memory(Syscall(SYS_openat, AT_FDCWD, "/proc/self/mem", O_RDONLY | O_CLOEXEC));
  result = slot.PassFds({memory.get()});
  if (result == 0) result = slot.Send(Op::kPassMemory, -1);
  return result < 0 ? result : slot.Send(Op::kGpu, fd, address, request);
}

// A process that has once been asked for a copy always sends one, though the policy may loosen.
Result SendVetted(Process& process, Slot& slot, int fd, uint32_t request, void* argument) {
  const Escape& escape = *nvidia::FindEscape(request);
  if (!process.sends_gpu_copies || nvidia::StaysUnsealed(escape)) {
    const Result result = SendInspected(slot, fd, request, argument);
    if (result != -protocol::kAsksForCopy) return result;
    process.sends_gpu_copies = true;
  }
  return StrictGpuIoctl(process, slot, fd, escape, argument);
}

// Has CUDA report no dma-buf support, so that libraries choose another route from the start.
void HideDmabufSupport(const nvidia::Control& control) {
  if (control.cmd != nvidia::kGpuGetInfo || control.status != 0 || control.paramsSize == 0) return;
  auto* const count = static_cast<uint32_t*>(ToPointer(control.params));
  const size_t room = (control.paramsSize - sizeof *count) / sizeof(nvidia::GpuInfo);
  for (nvidia::GpuInfo& info :
       std::span(reinterpret_cast<nvidia::GpuInfo*>(count + 1), std::min<size_t>(*count, room))) {
    if ((info.index & 0xffffff) == nvidia::kDmabufCapability) info.data = 0;
  }
}

// Set once the broker has withheld a registration of GPU memory from the driver.
constinit std::atomic<bool> has_withheld = false;

void EditAnswer(const Process& process, nvidia::Control& control) {
  if (process.mailbox.load()->hides_dmabuf) HideDmabufSupport(control);
  if (control.cmd == nvidia::kUnregisterVideoMemory && control.status == nvidia::kObjectNotFound &&
      has_withheld) {
    control.status = 0;
  }
}

// The nvidiactl fd that `client` was made on, or -1.
int FindOwner(Process& process, Slot& slot, uint32_t client) {
  const auto owns = [&](int fd) {
    return NvidiaMinor(fd) == nvidia::kControlMinor &&
           dmabuf::HasObject(client, client, [&](nvidia::Control& question) {
             return SendVetted(process, slot, fd, nvidia::kControlRequest, &question);
           });
  };
  static constinit std::atomic<int> last = -1;
  int owner = last;
  if (owns(owner)) return owner;
  owner = -1;
  ForEachNumber("/proc/thread-self/fd", [&](int fd) {
    if (owner < 0 && owns(fd)) owner = fd;
  });
  return last = owner;
}

Result Export(Process& process, Slot& slot, int fd, const Escape& escape, void* argument) {
  if (!IsUsable(argument, escape.size, Use::kWrite)) return -EFAULT;
  dmabuf::ExportHead head{};
  std::memcpy(&head, argument, sizeof head);
  const int owner = FindOwner(process, slot, head.hClient);
  const int target = Syscall(SYS_fcntl, head.fd, F_GETFD) < 0 ? -1 : head.fd;

  // The broker asks again if the call was interrupted, which now only a stop can do.
  const BlockedSignals blocked;
  Result result = -protocol::kUnknownFile;
  for (int attempt = 0; attempt < 8 && result == -protocol::kUnknownFile; ++attempt) {
    std::memcpy(slot.mailbox().request.data(), argument, escape.size);
    result = slot.PassFds({fd, owner, target});
    if (result == 0) result = slot.Send(Op::kExport, fd, escape.request());
  }
  if (result == 0) std::memcpy(argument, slot.mailbox().response.data(), escape.size);
  return result == -protocol::kUnknownFile ? -EMFILE : result;
}

void Trace(int fd, const Escape& escape, const std::byte* argument, Result result) {
  const auto word = [&](size_t offset) {
    return result < 0 ? 0 : verbs::Load<uint32_t>({argument, escape.size}, offset);
  };
  Text text;
  text.Add("[%ld] fd %d %s(%#x) = %ld, status %#x", Syscall(SYS_gettid), fd, escape.name,
           word(escape.subcommand_offset), result, word(escape.status_offset));
  Report(LogLevel::kTrace, text.view());
}

}  // namespace

const Escape* FindInspectedEscape(int fd, uint32_t request) {
  const Escape* escape = nvidia::FindEscape(request);
  if (escape == nullptr) return nullptr;
  const KeepErrno keep;
  const int minor = NvidiaMinor(fd);
  return minor >= 0 && minor != nvidia::kModesetMinor ? escape : nullptr;
}

Result GpuIoctl(int fd, uint32_t request, const Escape& escape, void* argument) {
  Process* process = nullptr;
  if (const Result result = Process::Attach(process); result < 0) return result;
  Slot slot(*process);
  auto* const bytes = static_cast<std::byte*>(argument);
  Result result = escape.subcommand == nvidia::Subcommand::kExport
                      ? Export(*process, slot, fd, escape, argument)
                      : SendVetted(*process, slot, fd, request, argument);
  const bool withheld = result == -protocol::kWithheld;
  if (withheld) has_withheld = true;
  if (withheld || result == -protocol::kRefusedInStatus) {
    if (!IsUsable(argument, escape.size, Use::kWrite)) return -EFAULT;
    verbs::Store({bytes + escape.status_offset, sizeof(uint32_t)},
                 withheld ? 0 : nvidia::RefusalStatus(escape.subcommand));
    result = 0;
  } else if (result == 0 && escape.subcommand == nvidia::Subcommand::kControl) {
    EditAnswer(*process, *static_cast<nvidia::Control*>(argument));
  }
  if (settings.tracing()) Trace(fd, escape, bytes, result);
  return result;
}

[[gnu::noinline]] void EditDriverParameters(int fd) {
  const KeepErrno keep;
  std::array<char, 8192> text{};
  size_t size = 0;
  for (Result more = 0;
       (more = Syscall(SYS_pread64, fd, &text[size], text.size() - 1 - size, size)) > 0;) {
    size += static_cast<size_t>(more);
  }
  constexpr const char* kLine = "ModifyDeviceFiles: 1";
  if (char* const line = strstr(text.data(), kLine)) {
    line[strlen(kLine) - 1] = '0';
    const UniqueFd copy(Syscall(SYS_memfd_create, "params", MFD_CLOEXEC));
    if (Syscall(SYS_pwrite64, copy.get(), text.data(), size, 0L) > 0) Replace(fd, copy);
  }
}

}  // namespace rdmashim::shim
