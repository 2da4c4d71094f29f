// ioctl and write, the two ways to command a device; and read, which takes its events.
#include <fcntl.h>

#include <cstdarg>

#include "libshim/cm_client.h"
#include "libshim/gpu_client.h"
#include "libshim/next.h"
#include "libshim/observer.h"
#include "libshim/settings.h"
#include "libshim/verbs_client.h"
#include "nvidia/escapes.h"
#include "verbs/abi.h"

namespace rdmashim::shim {
namespace {

Result DeviceWrite(int fd, const void* buffer, size_t size) {
  const Result result = WithDevice(fd, [&](const DeviceFd& device) {
    return (device.is_cm() ? CmWrite : VerbsWrite)(device, buffer, size);
  });
  return result < 0 ? result : static_cast<Result>(size);
}

}  // namespace

RDMASHIM_WRAP(int, ioctl, (int fd, unsigned long request, ...)) {
  va_list args;
  va_start(args, request);
  void* argument = va_arg(args, void*);
  va_end(args);
  const auto number = static_cast<uint32_t>(request);
  if (settings.observes) [[unlikely]] {
    if (number == RDMA_VERBS_IOCTL) return ObserveVerbsIoctl(fd, argument);
    ObserveGpuIoctl(fd, number, argument);
    return real_ioctl(fd, request, argument);
  }
  if (nvidia::kMayHaveSubcommand[number & 0xff]) [[unlikely]] {
    if (const nvidia::Escape* escape = FindInspectedEscape(fd, number)) {
      return static_cast<int>(ToLibc([&] { return GpuIoctl(fd, number, *escape, argument); }));
    }
    // The broker cannot always see that an fd is closed, and would report the call.
    if (nvidia::FindEscape(number) != nullptr && syscall(SYS_fcntl, fd, F_GETFD) < 0) return -1;
  }
  if (number != RDMA_VERBS_IOCTL) [[likely]] {
    return real_ioctl(fd, request, argument);
  }
  return static_cast<int>(ToLibc([&] {
    if (const std::optional<Result> known = ContinueGidScan(fd, argument)) return *known;
    return WithDevice(fd, [&](const DeviceFd& device) {
      return device.is_cm() ? -ENOTTY : VerbsIoctl(device, argument);
    });
  }));
}

RDMASHIM_WRAP(ssize_t, write, (int fd, const void* buffer, size_t size)) {
  const int saved = errno;
  if (MayBeDevice(fd)) [[unlikely]] {
    if (settings.observes) {
      return ObserveWrite(fd, buffer, size, [](int to, const void* data, size_t bytes) {
        return real_write(to, data, bytes);
      });
    }
    const long result = ToLibc([&] { return DeviceWrite(fd, buffer, size); });
    if (result >= 0 || errno != ENOTTY) return result;
    errno = saved;  // the number has been reused for some other file
  }
  const ssize_t written = real_write(fd, buffer, size);
  if (written >= 0 || errno != EACCES || settings.observes) [[likely]] {
    return written;
  }
  // This is how the kernel answers a write to a device fd that the shim has not met yet.
  errno = saved;
  return ToLibc([&] {
    const Result result = DeviceWrite(fd, buffer, size);
    return result == -ENOTTY ? -EACCES : result;
  });
}

RDMASHIM_WRAP(ssize_t, read, (int fd, void* buffer, size_t size)) {
  using Event = ib_uverbs_async_event_desc;
  Process* const process = size == sizeof(Event) ? Process::Peek() : nullptr;
  if (process == nullptr) [[likely]] {
    return real_read(fd, buffer, size);
  }
  const ssize_t got = real_read(fd, buffer, size);
  if (got == sizeof(Event))
    process->gids.NoteRead(verbs::Load<Event>({static_cast<const std::byte*>(buffer), size}));
  return got;
}

}  // namespace rdmashim::shim
