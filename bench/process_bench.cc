// What a process pays. bench/host.py runs these inside a sandbox and outside, and compares.
#include <benchmark/benchmark.h>
#include <fcntl.h>
#include <linux/seccomp.h>
#include <seccomp.h>
#include <spawn.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "base/files.h"
#include "bench/in_child.h"
#include "broker/notify/listener.h"
#include "confine/enter.h"
#include "libshim/gpu_strict.h"
#include "libshim/verbs_client.h"
#include "nvidia/escapes.h"
#include "verbs/builder.h"

namespace rdmashim {
namespace {

constexpr const char* kOrdinaryFile = "/usr/share/common-licenses/Apache-2.0";
constexpr uint32_t kTrapped = 0xfeed;

void Call(benchmark::State& state, void (*call)(int null)) {
  InChild(state, [call] {
    if (!confine::IsConfined()) InstallTrivialFilter(SCMP_ACT_ERRNO(EPERM), kTrapped);
    return [call, null = open("/dev/null", O_WRONLY)] { call(null); };
  });
}

void Write(int null) { std::ignore = write(null, "", 1); }
void Close(int null) { close(dup(null)); }
void Open(int /*null*/) { close(open(kOrdinaryFile, O_RDONLY)); }
void Stat(int /*null*/) {
  struct stat status {};
  stat(kOrdinaryFile, &status);
}
BENCHMARK_CAPTURE(Call, write, Write)->UseManualTime();
BENCHMARK_CAPTURE(Call, dup_and_close, Close)->UseManualTime();
BENCHMARK_CAPTURE(Call, open_and_close, Open)->UseManualTime();
BENCHMARK_CAPTURE(Call, stat, Stat)->UseManualTime();

// The least that any broker could cost.
void BareNotification(benchmark::State& state) {
  if (confine::IsConfined()) return state.SkipWithError("run this outside a sandbox");
  InChild(state, [] {
    const broker::Listener listener((UniqueFd(InstallTrivialFilter(SCMP_ACT_NOTIFY, kTrapped))));
    if (fork() == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      while (true) {
        if (const std::optional<seccomp_notif> call = listener.Receive()) {
          listener.Continue(call->id);
        }
      }
    }
    return [null = open("/dev/null", O_WRONLY)] { ioctl(null, kTrapped, 0); };
  });
}
BENCHMARK(BareNotification)->UseManualTime();

// reg_mr through the shim's client, the real filter and broker, and on into /dev/null.
void FullTrip(benchmark::State& state, bool has_other_thread) {
  if (!confine::IsConfined()) return state.SkipWithError("run this under `rdmashim run`");
  InChild(state, [has_other_thread] {
    if (has_other_thread) std::thread(pause).detach();
    shim::DeviceFd device = {nullptr, open("/dev/null", O_WRONLY), {1, RDMA_DRIVER_RXE}};
    if (shim::Process::Attach(device.process) != 0) _exit(1);
    return [device] {
      ib_uverbs_reg_mr command{};
      command.start = 1 << 30;
      ib_uverbs_reg_mr_resp response{};
      auto request = verbs::Builder::Legacy(RDMA_DRIVER_RXE, IB_USER_VERBS_CMD_REG_MR);
      request.In(UVERBS_ATTR_CORE_IN, verbs::BytesOf(command)).Out(UVERBS_ATTR_CORE_OUT, response);
      fcntl(device.fd, F_GETSIG);  // as the wrapper does
      if (shim::VerbsIoctl(device, &request) != -ENOTTY) _exit(1);
    };
  });
}
BENCHMARK_CAPTURE(FullTrip, threads, true)->UseManualTime();
BENCHMARK_CAPTURE(FullTrip, one_thread, false)->UseManualTime();

// FullTrip's command fails, and so ends with this trip. One that succeeds does not.
void DoneTrip(benchmark::State& state) {
  if (!confine::IsConfined()) return state.SkipWithError("run this under `rdmashim run`");
  InChild(state, [] {
    shim::Process* process = nullptr;
    if (shim::Process::Attach(process) != 0) _exit(1);
    return [slot = std::make_shared<shim::Slot>(*process)] {
      if (slot->Send(protocol::Op::kDone, -1, ENOTTY) != 0) _exit(1);
    };
  });
}
BENCHMARK(DoneTrip)->UseManualTime();

// A control under gpu.strict, until the broker has borrowed the file and found that it is no GPU.
void GpuCopyTrip(benchmark::State& state) {
  if (!confine::IsConfined()) return state.SkipWithError("run this under `rdmashim run`");
  InChild(state, [] {
    shim::Process* process = nullptr;
    if (shim::Process::Attach(process) != 0) _exit(1);
    return [process, null = open("/dev/null", O_WRONLY)] {
      std::array<std::byte, 1024> parameters{};
      nvidia::Control control{};
      control.params = reinterpret_cast<uintptr_t>(parameters.data());
      control.paramsSize = parameters.size();
      struct stat status {};
      fstat(null, &status);  // as the wrapper does
      shim::Slot slot(*process);
      const nvidia::Escape& escape = *nvidia::FindEscape(nvidia::kControlRequest);
      if (shim::StrictGpuIoctl(*process, slot, null, escape, &control) != -ENOTTY) _exit(1);
    };
  });
}
BENCHMARK(GpuCopyTrip)->UseManualTime();

void SpawnTrue(benchmark::State& state, char* const* environment) {
  const std::array<const char*, 2> words = {"/bin/true", nullptr};
  for ([[maybe_unused]] auto iteration : state) {
    pid_t child = 0;
    int status = 1;
    posix_spawn(&child, words[0], nullptr, nullptr, const_cast<char* const*>(words.data()),
                environment);
    if (waitpid(child, &status, 0) != child || status != 0) return state.SkipWithError("it failed");
  }
}

void Spawn(benchmark::State& state) { SpawnTrue(state, environ); }
BENCHMARK(Spawn)->UseRealTime();

void StartSandbox(benchmark::State& state) {
  std::string preload = "LD_PRELOAD=" + ParentOf(Canonical("/proc/self/exe")) + "/librdmashim.so";
  const std::array<char*, 2> environment = {preload.data(), nullptr};
  SpawnTrue(state, environment.data());
}
BENCHMARK(StartSandbox)->UseRealTime();

}  // namespace
}  // namespace rdmashim
