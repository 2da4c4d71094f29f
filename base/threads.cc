#include "base/threads.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <ctime>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

#include "base/limits.h"
#include "base/log.h"

namespace rdmashim {
namespace {

constexpr int kInterruptSignal = SIGALRM;

void Mask(int how, int signal) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, signal);
  pthread_sigmask(how, &signals, nullptr);
}

}  // namespace

void ReportNoThread() {
  static std::atomic<bool> said = false;
  if (said.exchange(true)) return;
  Log(LogLevel::kError, std::string("the broker cannot start a thread") + LimitRemedy(EAGAIN) +
                            ", or that on memory (`ulimit -v`)");
}

bool StartDetached(std::function<void()> work) {
  try {
    std::thread([work = std::move(work)] {
      try {
        work();
      } catch (const std::bad_alloc&) {  // NOLINT(*-empty-catch): it ends this thread alone
      }
    }).detach();
    return true;
  } catch (const std::exception&) {
    ReportNoThread();
    return false;
  }
}

void OnScratchThread(const std::function<void()>& work) {
  try {
    std::async(std::launch::async, work).get();
  } catch (const std::system_error&) {
    ReportNoThread();
    throw;
  }
}

Result OnLastingThread(const std::function<Result()>& work) {
  struct Handoff {
    std::mutex one_caller;
    std::mutex mutex;
    std::condition_variable changed;
    const std::function<Result()>* work = nullptr;
    Result result = 0;
    bool has_thread = false;
  };
  static Handoff& shared = *new Handoff;
  const std::lock_guard turn(shared.one_caller);
  std::unique_lock lock(shared.mutex);
  const auto serve = [] {
    for (std::unique_lock own(shared.mutex);; shared.changed.notify_all()) {
      shared.changed.wait(own, [] { return shared.work != nullptr; });
      shared.result = (*std::exchange(shared.work, nullptr))();
    }
  };
  shared.has_thread = shared.has_thread || StartDetached(serve);
  if (!shared.has_thread) return -ENOMEM;
  shared.work = &work;
  shared.changed.notify_all();
  shared.changed.wait(lock, [] { return shared.work == nullptr; });
  return shared.result;
}

void BlockAllSignals() {
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) {};
  sigaction(kInterruptSignal, &action, nullptr);
  sigaction(WakeSignal(), &action, nullptr);
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, nullptr);
}

void UnblockWakeSignal() { Mask(SIG_UNBLOCK, WakeSignal()); }

Interrupter::Interrupter() {
  sigevent event{};
  event.sigev_notify = SIGEV_THREAD_ID;
  event.sigev_signo = kInterruptSignal;
  event._sigev_un._tid = gettid();
  if (syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer_) != 0) timer_ = -1;
  constexpr timespec kPeriod = {0, 10'000'000};
  const itimerspec repeating = {kPeriod, kPeriod};
  syscall(SYS_timer_settime, timer_, 0, &repeating, nullptr);
  Mask(SIG_UNBLOCK, kInterruptSignal);
}

Interrupter::~Interrupter() {
  const int saved = errno;
  syscall(SYS_timer_delete, timer_);
  Mask(SIG_BLOCK, kInterruptSignal);
  errno = saved;
}

}  // namespace rdmashim
