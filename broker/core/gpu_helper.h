// The process that makes NVIDIA's ioctls under gpu.strict, on a copy that no program can write.
//
// The driver follows pointers and fds in that copy, which the program has chosen. So they must find
// nothing: the helper is a fresh image with no capabilities and only the caller's own files, and
// its loop keeps nothing in memory that a call could overwrite to steer the next.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "base/shared_memory.h"

namespace rdmashim::broker {

// A program that can be a broker calls RunGpuHelper first if this is its argv[0].
inline constexpr std::string_view kGpuHelperName = "rdmashim-gpu";
[[noreturn]] void RunGpuHelper();

// One process's helpers: as many as it has had calls under way at once. Thread-safe.
class GpuHelpers {
 public:
  // `copy` begins with the argument, and is edited as the driver edits it. `parameter_fd` may be
  // -1. Returns 0 or the ioctl's error, and -EIO if there is no helper to be had.
  Result Ioctl(int fd, uint32_t request, std::span<std::byte> copy, int parameter_fd);

 private:
  struct Helper {
    Helper(pid_t child, UniqueFd link, SharedMemory shared)
        : pid(child), socket(std::move(link)), memory(std::move(shared)) {}
    Helper(const Helper&) = delete;
    Helper& operator=(const Helper&) = delete;
    ~Helper();

    [[nodiscard]] bool IsPolling() const;
    bool Receive(int32_t& result);

    pid_t pid;
    UniqueFd socket;
    SharedMemory memory;
    unsigned missed = 0;  // calls in a row whose answer was slept for
  };

  std::unique_ptr<Helper> Take();

  std::mutex mutex_;
  std::vector<std::unique_ptr<Helper>> idle_;
};

}  // namespace rdmashim::broker
