#include "broker/threads.h"

#include <csignal>
#include <ctime>
#include <system_error>
#include <thread>

namespace rdmashim::broker {
namespace {

constexpr int kSpareThreads = 3;
constexpr int kInterruptSignal = SIGALRM;

void MaskInterruptSignal(int how) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, kInterruptSignal);
  pthread_sigmask(how, &signals, nullptr);
}

}  // namespace

bool StartDetached(std::function<void()> work) {
  try {
    std::thread([work = std::move(work)] {
      try {
        work();
      } catch (const std::bad_alloc&) {  // this thread's failure, not the sandbox's
      }
    }).detach();
    return true;
  } catch (const std::system_error&) {
    return false;
  }
}

bool Workers::StartOne() {
  ++idle_;
  if (++threads_ <= kMostThreads && StartDetached([this] { Run(); })) return true;
  --threads_;
  --idle_;
  return false;
}

void Workers::Run() {
  while (true) {
    const std::optional<seccomp_notif> notification = listener_.Receive();
    if (!notification) {
      if (listener_.IsDeserted()) return;
      continue;
    }
    if (--idle_ == 0) StartOne();
    try {
      handler_(*notification);
    } catch (const std::exception&) {
      // Out of memory or threads. That is this call's failure, not the sandbox's.
      listener_.Reply(notification->id, -ENOMEM);
    }
    // In one step, or several threads could each leave the work to the others.
    int idle = idle_;
    while (idle < kSpareThreads && !idle_.compare_exchange_weak(idle, idle + 1)) {
    }
    if (idle >= kSpareThreads) break;
  }
  --threads_;
}

Interrupter::Interrupter() {
  sigevent event{};
  event.sigev_notify = SIGEV_THREAD_ID;
  event.sigev_signo = kInterruptSignal;
  event._sigev_un._tid = gettid();
  if (syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer_) != 0) timer_ = -1;
  constexpr timespec kPeriod = {0, 10'000'000};
  const itimerspec repeating = {kPeriod, kPeriod};
  syscall(SYS_timer_settime, timer_, 0, &repeating, nullptr);
  MaskInterruptSignal(SIG_UNBLOCK);
}

Interrupter::~Interrupter() {
  const int saved = errno;
  syscall(SYS_timer_delete, timer_);
  MaskInterruptSignal(SIG_BLOCK);
  errno = saved;
}

void Interrupter::SetUpSignals() {
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) {};
  sigaction(kInterruptSignal, &action, nullptr);
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, nullptr);
}

}  // namespace rdmashim::broker
