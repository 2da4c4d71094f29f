#include "confine/requirements.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>

#include "absl/strings/numbers.h"
#include "base/files.h"
#include "host/nodes.h"
#include "protocol/window.h"

namespace rdmashim::confine {

absl::Status CheckHost() {
  std::error_code error;
  if (std::filesystem::read_symlink("/proc/self", error) != std::to_string(getpid())) {
    return absl::FailedPreconditionError(
        "/proc does not show this PID namespace, so callers cannot be checked; mount a fresh "
        "/proc");
  }
  // The newest call that rdmashim cannot do without; SECCOMP_ADDFD_FLAG_SEND came with it.
  if (madvise(nullptr, 0, MADV_POPULATE_READ) != 0) {
    return absl::FailedPreconditionError("this kernel is too old; rdmashim needs Linux 5.14");
  }
  // With fewer, listing the host would fail here and there, and pass for a host with less in it.
  constexpr rlim_t kFewestFds = 20;
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_max < kFewestFds) {
    return absl::FailedPreconditionError("the broker needs at least 20 fds; raise `ulimit -n`");
  }
  // With 0, a heap could begin at address 0, and the brk(0) that the filter allows would unmap it.
  uint64_t lowest = 0;
  if (!absl::SimpleAtoi(ReadAttribute("/proc/sys/vm/mmap_min_addr"), &lowest) || lowest == 0 ||
      lowest > protocol::kWindowBase) {
    return absl::FailedPreconditionError(
        "vm.mmap_min_addr is unreadable, 0 or above 65536, so the sealed window cannot be kept; "
        "run `sysctl vm.mmap_min_addr=65536`");
  }
  // A sandbox must know every path of the GPU nodes to hide them.
  return host::NvidiaDriverRoot().status();
}

}  // namespace rdmashim::confine
