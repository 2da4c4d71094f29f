#include "libshim/slot.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>

#include <cstdio>
#include <cstring>
#include <tuple>

#include "base/fd_passing.h"
#include "base/signals.h"
#include "base/spin.h"
#include "libshim/channel.h"
#include "libshim/clock.h"
#include "libshim/report.h"
#include "libshim/settings.h"
#include "libshim/user_memory.h"
#include "policy/rules.h"
#include "verbs/layout.h"

namespace rdmashim::shim {
namespace {

using protocol::Op;

static_assert(protocol::kSlots <= 32, "busy_slots has a bit for each");

// The broker rewrites a slot only when the thread that last used it has called again. So a thread
// keeps one of these first slots for good, and pays one round trip a command. The other slots are
// handed back with a second call, Op::kDone.
constexpr size_t kKeptSlots = protocol::kSlots / 2;

// A thread that does nothing, for as long as this lives. broker/notify/window.h says what it
// proves. libc is not told of it, and its maker must have blocked every signal.
class IdleThread {
 public:
  IdleThread() {
    // The thread shares its maker's errno, which it changes only once it has been told to end.
    const auto wait = [](void* may_end) {
      while (*static_cast<std::atomic<uint32_t>*>(may_end) == 0) {
        syscall(SYS_futex, may_end, FUTEX_WAIT_PRIVATE, 0, nullptr);
      }
      return 0;
    };
    constexpr int kFlags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD |
                           CLONE_SYSVSEM | CLONE_PARENT_SETTID | CLONE_CHILD_CLEARTID;
    clone(wait, stack_.end(), kFlags, &may_end_, &id_, nullptr, &id_);
  }
  ~IdleThread() {
    may_end_ = 1;
    Syscall(SYS_futex, &may_end_, FUTEX_WAKE_PRIVATE, 1);
    for (pid_t id = 0; (id = id_) != 0;) Syscall(SYS_futex, &id_, FUTEX_WAIT, id, nullptr);
  }

  // Empty if there is no thread.
  [[nodiscard]] UniqueFd OpenMaps() const {
    std::array<char, 48> path;
    std::ignore = snprintf(path.data(), path.size(), "/proc/self/task/%d/maps", id_.load());
    return UniqueFd(Syscall(SYS_openat, AT_FDCWD, path.data(), O_RDONLY | O_CLOEXEC));
  }

 private:
  // Both are futexes.
  std::atomic<pid_t> id_ = 0;  // the kernel clears it at the thread's end
  std::atomic<uint32_t> may_end_ = 0;
  alignas(16) std::array<char, 2048> stack_;
};

}  // namespace

Slot::Slot(Process& process) : process_(process), thread_(static_cast<pid_t>(Syscall(SYS_gettid))) {
  if (TryTake(thread_) || TryTake(0)) return;
  ++process_.slot_waiters;
  while (true) {
    const uint32_t busy = process_.busy_slots;
    if (TryTake(thread_) || TryTake(0)) break;
    // The wait is bounded, as the same slots may be busy again by the time that this thread sleeps.
    const timespec timeout = {0, 10'000'000};
    Syscall(SYS_futex, &process_.busy_slots, FUTEX_WAIT_PRIVATE, busy, &timeout);
  }
  --process_.slot_waiters;
}

Slot::~Slot() {
  process_.busy_slots &= ~(1U << index_);
  if (process_.slot_waiters != 0) Syscall(SYS_futex, &process_.busy_slots, FUTEX_WAKE_PRIVATE, 1);
}

bool Slot::TryTake(pid_t reader) {
  for (index_ = 0; index_ < (reader == 0 ? protocol::kSlots : kKeptSlots); ++index_) {
    const uint32_t bit = 1U << index_;
    const std::atomic<pid_t>& kept_for = process_.slots[index_].reader;
    if (kept_for != reader || (process_.busy_slots.fetch_or(bit) & bit) != 0) continue;
    if (kept_for == reader) return true;
    process_.busy_slots &= ~bit;
  }
  return false;
}

Result Slot::CheckEarly(const verbs::Request& request) const {
  mailbox().refused_early = 0;
  if (!process_.has_been_refused || !process_.mailbox.load()->early_check) return 0;
  const std::optional<policy::Need> need = policy::FirstRefused(process_.rules, request);
  // Only the broker can tell libfabric's probe of a QP type from its use.
  if (!need || need->key == policy::Key::kQpTypes) return 0;
  if (need->probe) return -need->Error();
  const uint64_t count = ++process_.refusals[static_cast<size_t>(need->key)];
  constexpr uint64_t kSentOneByOne = 10;
  uint64_t round = kSentOneByOne;
  while (round < count) round *= 10;
  if (count > kSentOneByOne && count != round) return -need->Error();
  if (count > kSentOneByOne) {
    mailbox().refused_early = static_cast<uint32_t>(count - count / 10 - 1);
  }
  return 0;
}

void Slot::NoteFailure(const verbs::Request& request) const {
  if (!settings.early_check || process_.has_been_refused) return;
  const std::optional<policy::Need> need = policy::FirstRefused(process_.rules, request);
  if (!need || need->probe) return;
  uint64_t none = 0;  // or a late thread could step over a count at which CheckEarly reports
  process_.refusals[static_cast<size_t>(need->key)].compare_exchange_strong(none, 1);
  process_.has_been_refused = true;
}

Result Slot::SendUndecodable(Op op, int fd, const verbs::Request& request,
                             const verbs::DecodeError& error) {
  if (error.reason == nullptr) return -error.error;
  mailbox().request_bytes = static_cast<uint32_t>(request.size);
  return Send(op, fd);
}

Result Slot::PassFds(std::initializer_list<int> fds) {
  const Result opened = Send(Op::kOpenFdSocket, -1);
  if (opened < 0) return opened;
  const UniqueFd socket(opened);
  const char byte = 0;
  for (const int fd : fds) {
    if (!SendWithFd(socket.get(), &byte, 1, fd)) return -errno;
  }
  return 0;
}

void Slot::BeginCall() const {
  // An unchanged cache line stays with the poller's core too.
  if (mailbox().message[0] != '\0') mailbox().message[0] = '\0';
  ++process_.slots[index_].sequence;
}

void Slot::ShowMessage() const {
  const auto& message = mailbox().message;
  if (message[0] != '\0')
    Report(LogLevel::kWarn, {message.data(), strnlen(message.data(), message.size())});
}

Result Slot::MakeTrip(Op op, int fd, uint64_t operand, uint32_t request) {
  ++trips_;
  process_.slots[index_].posts = 0;
  return Call{.op = op,
              .fd = fd,
              .operand = operand,
              .session = process_.session,
              .slot = static_cast<uint8_t>(index_),
              .sequence = process_.slots[index_].sequence,
              .request = request}
      .Send();
}

Result Slot::AwaitPoller(Op op, int fd) const {
  protocol::Polling& polling = mailbox().polling;
  const int64_t patience = polling.patience_ns;
  if (patience == 0) return -EINTR;
  const uint64_t sequence = process_.slots[index_].sequence;
  polling.posted.fd.store(fd, std::memory_order_relaxed);
  polling.posted.op.store(op, std::memory_order_relaxed);
  polling.posted.sequence.store(sequence, std::memory_order_release);
  // The worker of the last trip may still be queued on this core, where it counts as runnable even
  // if it has gone to sleep. The poller would take it for a task that wants a core.
  constexpr uint32_t kYields = 4;
  if (process_.slots[index_].posts++ < kYields) Syscall(SYS_sched_yield);
  const int64_t deadline = Nanoseconds() + patience;
  while (polling.answered != sequence) {
    if (polling.patience_ns == 0 || Nanoseconds() > deadline) return -EINTR;
    PauseSpinning();
  }
  return polling.result;
}

Result Slot::Send(Op op, int fd, uint64_t operand, uint32_t request) {
  BeginCall();
  const Result result = MakeTrip(op, fd, operand, request);
  ShowMessage();
  return result;
}

Result Slot::Post(Op op, int fd, uint64_t operand) {
  BeginCall();
  Result result = operand == 0 ? AwaitPoller(op, fd) : -EINTR;
  if (result == -EINTR) result = MakeTrip(op, fd, operand, protocol::kCallRequest);
  ShowMessage();
  return result;
}

std::byte* Slot::tail() const {
  return static_cast<std::byte*>(ToPointer(protocol::TailAddress(index_)));
}

[[gnu::noinline]] Result Slot::SendWithMaps(Op op, int fd, uint64_t address, uint32_t request) {
  // A handler that left by longjmp would leave the thread without its stack.
  const BlockedSignals blocked;
  const IdleThread thread;
  Result result = PassFds({thread.OpenMaps().get()});
  if (result == 0) result = Send(Op::kPassMaps, -1);
  return result < 0 ? result : Send(op, fd, address, request);
}

Result Slot::SendFromWindow(Op op, int fd, uint64_t address, uint32_t request) {
  mailbox().wants_done = mailbox().refused = mailbox().try_again = false;
  Result result = Send(op, fd, address, request);
  if (result == -protocol::kAsksForMaps) result = SendWithMaps(op, fd, address, request);
  // The broker cannot see that the kernel has failed a command, and would go on counting it.
  const bool keep = index_ < kKeptSlots && !mailbox().wants_done && result != -EBUSY &&
                    (result >= 0 || mailbox().refused);
  process_.slots[index_].reader = keep ? thread_ : 0;
  if (!keep) Send(Op::kDone, fd, result < 0 && op == Op::kSealed ? -result : 0);
  return result;
}

Result Slot::SendSealed(int fd, const verbs::Request& request) {
  const uint64_t address = protocol::TailAddress(index_) - verbs::HeaderToBoundary(request);
  Result result = 0;
  do {
    result = SendFromWindow(Op::kSealed, fd, address, RDMA_VERBS_IOCTL);
  } while (result == -EBUSY && mailbox().try_again);
  return result;
}

Result Slot::SendGpuSealed(int fd, uint32_t request) {
  return SendFromWindow(Op::kGpuSealed, fd, protocol::SealedAddress(index_), request);
}

}  // namespace rdmashim::shim
