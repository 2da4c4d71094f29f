// A library whose constructor starts a thread, which tries to open a device node directly.
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <thread>

namespace {

[[gnu::constructor]] void TryEarly() {
  std::thread([] {
    const long fd = syscall(SYS_openat, AT_FDCWD, "/dev/infiniband/uverbs0", O_RDWR);
    std::puts(fd >= 0 ? "opened" : "refused");
  }).join();
}

}  // namespace
