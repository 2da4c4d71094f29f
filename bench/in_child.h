// For the benchmarks that need a seccomp filter of their own.
#pragma once

#include <benchmark/benchmark.h>
#include <seccomp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>

#include "confine/enter.h"

namespace rdmashim {

// It has one rule, for this ioctl. Returns the listener.
inline int InstallTrivialFilter(uint32_t action, uint32_t ioctl) {
  scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
  seccomp_attr_set(filter, SCMP_FLTATR_CTL_SSB, 1);
  const scmp_arg_cmp request = {1, SCMP_CMP_EQ, ioctl, 0};
  seccomp_rule_add_array(filter, action, SCMP_SYS(ioctl), 1, &request);
  return seccomp_load(filter) == 0 ? seccomp_notify_fd(filter) : -1;
}

// A filter cannot be taken off, so each measurement has a process of its own. `prepare` runs there,
// and returns what to time.
template <typename Prepare>
void InChild(benchmark::State& state, Prepare prepare) {
  constexpr int kBatch = 2000;
  while (state.KeepRunningBatch(20 * kBatch)) {
    std::array<int, 2> ends{};
    std::ignore = pipe(ends.data());
    const pid_t child = fork();
    if (child == 0) {
      const auto work = prepare();
      // The quickest batch is the one that met the least else.
      std::chrono::duration<double> least = std::chrono::hours(1);
      for (int batch = 0; batch < 20; ++batch) {
        const auto start = std::chrono::steady_clock::now();
        for (int i = 0; i < kBatch; ++i) work();
        least = std::min<decltype(least)>(least, std::chrono::steady_clock::now() - start);
      }
      _exit(write(ends[1], &least, sizeof least) < 0 ? 1 : 0);
    }
    close(ends[1]);
    double seconds = 0;
    if (read(ends[0], &seconds, sizeof seconds) != sizeof seconds) state.SkipWithError("it failed");
    close(ends[0]);
    waitpid(child, nullptr, 0);
    state.SetIterationTime(20 * seconds);
    if (state.error_occurred()) return;
  }
}

}  // namespace rdmashim
