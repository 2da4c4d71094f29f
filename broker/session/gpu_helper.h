// The process that makes NVIDIA's ioctls under gpu.strict, on a copy that no program can write.
//
// The driver follows pointers and fds in that copy, which the program has chosen. So they must find
// nothing: the helper is a fresh image with no capabilities and only the caller's own files, and
// its loop keeps nothing in memory that a call could overwrite to steer the next.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "base/result.h"
#include "base/shared_memory.h"

namespace rdmashim::broker {

// A program that can be a broker calls RunGpuHelper first if this is its argv[0].
inline constexpr std::string_view kGpuHelperName = "rdmashim-gpu";
[[noreturn]] void RunGpuHelper();

// A caller's files, held for one call.
struct LentFiles {
  UniqueFd device;
  UniqueFd parameter;  // may be empty
};

class GpuHelper {
 public:
  // Errors name the cause and the remedy.
  static absl::StatusOr<std::unique_ptr<GpuHelper>> Start();

  GpuHelper(pid_t pid, UniqueFd socket, SharedMemory memory)
      : pid_(pid), socket_(std::move(socket)), memory_(std::move(memory)) {}
  ~GpuHelper();

  // `copy` begins with the argument, and is edited as the driver edits it. Returns 0 or the ioctl's
  // error, and -EIO if the helper has died.
  Result Ioctl(LentFiles files, uint32_t request, std::span<std::byte> copy);

 private:
  friend class GpuHelpers;

  [[nodiscard]] bool IsPolling() const;
  bool Receive(int32_t& result);

  const pid_t pid_;
  UniqueFd socket_;
  SharedMemory memory_;
  std::string cgroups_;
  unsigned missed_ = 0;  // calls in a row whose answer was slept for
};

// One process's helpers: as many as it has had calls under way at once. Thread-safe.
class GpuHelpers {
 public:
  // Returns a helper in the cgroups of `thread`, as the driver charges GPU memory to those of the
  // task that asks. Errors name the cause and the remedy.
  absl::StatusOr<std::unique_ptr<GpuHelper>> Take(pid_t thread);
  void Keep(std::unique_ptr<GpuHelper> helper);

 private:
  std::unique_ptr<GpuHelper> TakeIdle();

  Mutex<LockRank::kGpuHelpers> mutex_;
  std::vector<std::unique_ptr<GpuHelper>> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmashim::broker
