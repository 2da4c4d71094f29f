#include "host/cores.h"

#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <array>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/cgroups.h"
#include "base/files.h"
#include "base/path.h"

namespace rdmashim::host {

Cores::Cores() : load_(open("/proc/loadavg", O_RDONLY | O_CLOEXEC)) {
  if (cpu_set_t set; sched_getaffinity(0, sizeof set, &set) == 0) count_ = CPU_COUNT(&set);
}

bool Cores::HaveRoomForAllBut(unsigned tasks) const {
  // A task that has woken another is counted too until it sleeps, so one reading may be too high.
  constexpr int kReadings = 4;
  for (int reading = 0; reading < kReadings; ++reading) {
    std::array<char, 128> text{};  // "0.20 0.18 0.12 1/80 11206"
    if (pread(load_.get(), text.data(), text.size() - 1, 0) <= 0) return false;
    const std::vector<absl::string_view> fields =
        absl::StrSplit(text.data(), absl::ByAnyChar(" /"));
    unsigned runnable = 0;
    if (fields.size() > 3 && absl::SimpleAtoi(fields[3], &runnable) && runnable <= count_ + tasks)
      return true;
  }
  return false;
}

void LeaveCore(int core) {
  cpu_set_t all;
  if (sched_getcpu() != core || sched_getaffinity(0, sizeof all, &all) != 0) return;
  cpu_set_t others = all;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof all, &all);
}

bool HasCpuQuota() {
  for (std::string folder = CgroupOf(getpid(), "cpu"); IsWithin(folder, kCgroupMount);
       folder = ParentOf(folder)) {
    // For no limit, cgroup v2 has "max" and v1 has -1.
    for (const char* name : {"/cpu.max", "/cpu.cfs_quota_us"}) {
      if (absl::ascii_isdigit(ReadAttribute(folder + name)[0])) return true;
    }
  }
  return false;
}

}  // namespace rdmashim::host
