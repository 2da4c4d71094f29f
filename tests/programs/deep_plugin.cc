// A plug-in to load with RTLD_DEEPBIND. Its own getppid must win over libc's.
#include <fcntl.h>
#include <unistd.h>

namespace {

int OpenNode() noexcept { return open("/dev/infiniband/uverbs0", O_RDWR); }

const int early_fd = OpenNode();

}  // namespace

extern "C" {

[[gnu::visibility("default")]] pid_t getppid() noexcept { return -7; }

// How many of three things are right.
[[gnu::visibility("default")]] int Check() {
  return (early_fd >= 0 ? 1 : 0) + (OpenNode() >= 0 ? 1 : 0) + (getppid() == -7 ? 1 : 0);
}

}  // extern "C"
