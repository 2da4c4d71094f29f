#include "broker/core/workers.h"

#include <csignal>
#include <ctime>
#include <system_error>
#include <thread>

namespace rdmashim::broker {
namespace {

// Before Linux 6.11, only a signal ends the wait on a deserted listener.
int StopSignal() { return SIGRTMIN; }
constexpr int kInterruptSignal = SIGALRM;

void Mask(int how, int signal) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, signal);
  pthread_sigmask(how, &signals, nullptr);
}

}  // namespace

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
    return false;
  }
}

Result OnLastingThread(const std::function<Result()>& work) {
  struct Desk {
    std::mutex turn;  // one caller at a time
    std::mutex mutex;
    std::condition_variable changed;
    const std::function<Result()>* work = nullptr;
    Result result = 0;
    bool staffed = false;
  };
  static Desk& desk = *new Desk;
  const std::lock_guard turn(desk.turn);
  std::unique_lock lock(desk.mutex);
  desk.staffed = desk.staffed || StartDetached([] {
                   for (std::unique_lock own(desk.mutex);; desk.changed.notify_all()) {
                     desk.changed.wait(own, [] { return desk.work != nullptr; });
                     desk.result = (*std::exchange(desk.work, nullptr))();
                   }
                 });
  if (!desk.staffed) return -ENOMEM;
  desk.work = &work;
  desk.changed.notify_all();
  desk.changed.wait(lock, [] { return desk.work == nullptr; });
  return desk.result;
}

bool Workers::Start() {
  const std::lock_guard lock(mutex_);
  return AddThread() && StartDetached([self = shared_from_this()] { self->Watch(); });
}

void Workers::Stop() {
  const std::lock_guard lock(mutex_);
  stopped_ = true;
  changed_.notify_one();
}

bool Workers::AddThread() {
  if (threads_ > kMostCommands || !StartDetached([self = shared_from_this()] { self->Work(); })) {
    return false;
  }
  ++threads_;
  ++idle_;
  return true;
}

void Workers::Work() {
  Mask(SIG_UNBLOCK, StopSignal());
  std::unique_lock lock(mutex_);
  thread_ids_.insert(gettid());
  while (!stopped_) {
    lock.unlock();
    const std::optional<seccomp_notif> notification = listener_->Receive();
    lock.lock();
    if (!notification) {
      if (listener_->IsDeserted()) break;
      continue;
    }
    const auto has_room = [this] { return threads_ - idle_ < kMostCommands; };
    stuck_ = !command_ended_.wait_for(lock, stuck_ ? 0 * kPatience : kPatience, has_room);
    const bool stuck = stuck_;
    --idle_;
    called_ = true;
    if (!std::exchange(watching_, true)) changed_.notify_one();
    lock.unlock();
    try {
      handler_(*notification, stuck);
    } catch (const std::exception&) {
      // Out of memory or threads. That is this call's failure, not the sandbox's.
      listener_->Reply(notification->id, -ENOMEM);
    }
    lock.lock();
    command_ended_.notify_one();
    if (++idle_ > 1) break;
  }
  thread_ids_.erase(gettid());
  --idle_;
  --threads_;
}

void Workers::Watch() {
  constexpr std::chrono::milliseconds kPeriod(1);
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    changed_.wait(lock, [this] { return watching_ || stopped_; });
    called_ = false;
    changed_.wait_for(lock, kPeriod);
    // A command that has run all this while may go on for ever.
    if (idle_ == 0 && (!called_ || listener_->HasWaiting())) AddThread();
    watching_ = called_ || idle_ == 0;
  }
  while (threads_ != 0) {
    for (const pid_t thread : thread_ids_) syscall(SYS_tgkill, getpid(), thread, StopSignal());
    changed_.wait_for(lock, 10 * kPeriod);
  }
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
  Mask(SIG_UNBLOCK, kInterruptSignal);
}

Interrupter::~Interrupter() {
  const int saved = errno;
  syscall(SYS_timer_delete, timer_);
  Mask(SIG_BLOCK, kInterruptSignal);
  errno = saved;
}

void Interrupter::SetUpSignals() {
  struct sigaction action {};
  action.sa_handler = [](int /*signal*/) {};
  sigaction(kInterruptSignal, &action, nullptr);
  sigaction(StopSignal(), &action, nullptr);
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, nullptr);
}

}  // namespace rdmashim::broker
