#include "broker/session/gpu_helper.h"

#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/cgroups.h"
#include "base/daemonize.h"
#include "base/exit_status.h"
#include "base/fd_passing.h"
#include "base/poll_now.h"
#include "base/status_macros.h"
#include "broker/notify/fd_limit.h"
#include "protocol/gpu_helper.h"
#include "protocol/window.h"

namespace rdmashim::broker {
namespace {

// The helper's shared memory has this, and then the copy. The broker writes it anew for each call,
// and the helper reads it only once that call has been sent.
struct Exchange {
  uint32_t word = 0;  // the request, and then the ioctl's result
  // These only say when to use the socket, so any value is harmless.
  uint16_t polls = 0;  // how often to look for the next call before sleeping
  uint8_t sent = 0;
  uint8_t answered = 0;
  msghdr header{};
  iovec vector{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(2 * sizeof(int))> control{};
};

constexpr uintptr_t kExchangeAddress = 0x10000000;
constexpr size_t kCopyOffset = protocol::kGpuCopyAddress - kExchangeAddress;
constexpr size_t kSharedBytes = kCopyOffset + protocol::kRequestBytes;

// Most calls take less time than waking a core does, so each side polls briefly before it sleeps.
// That is wasted if the two share a core, so after some misses in a row they stop for a while.
constexpr std::chrono::microseconds kBrokerPoll(50);
constexpr uint16_t kHelperPolls = 3000;
constexpr unsigned kMostMisses = 3;
constexpr unsigned kCallsWithoutPolling = 64;

void* InHelper(size_t offset) {
  return reinterpret_cast<void*>(kExchangeAddress + offset);  // NOLINT(performance-no-int-to-ptr)
}

// The helper's loop, in assembly so that it has no stack, no return address and no variable:
//
//   while (true) {
//     for (left = polls; --left >= 0 && !sent;) pause;
//     if (recv(0, &word, 4, MSG_PEEK) != 4 || recvmsg(0, &header, 0) != 4) _exit(0);
//     word = ioctl(1, word, copy);
//     close_range(1, ~0);  // a file that stayed open would keep GPU memory allocated
//     sent = 0;
//     write(0, &word, 4);
//     answered = 1;
//   }
[[noreturn]] void ServeCalls() {
  asm volatile(
#if defined(__x86_64__)
      "1: xor %%edi, %%edi; mov %[word], %%esi; mov $4, %%edx; xor %%r8d, %%r8d; xor %%r9d, %%r9d;"
      "   movzwl %c[polls](%%rsi), %%ebx;"
      "3: dec %%ebx; js 4f; pause; cmpb $0, %c[sent](%%rsi); je 3b;"
      "4: mov %[recvfrom], %%eax; mov %[peek], %%r10d; syscall; cmp $4, %%rax; jne 2f;"
      "   mov %[recvmsg], %%eax; add %[header], %%esi; xor %%edx, %%edx; syscall;"
      "   cmp $4, %%rax; jne 2f;"
      "   mov %[ioctl], %%eax; mov $1, %%edi; mov %[word], %%ebx; mov (%%rbx), %%esi;"
      "   mov %[copy], %%edx; syscall; mov %%eax, (%%rbx);"
      "   mov %[close_range], %%eax; mov $-1, %%esi; xor %%edx, %%edx; syscall;"
      "   movb $0, %c[sent](%%rbx);"
      "   mov %[write], %%eax; xor %%edi, %%edi; mov %%ebx, %%esi; mov $4, %%edx; syscall;"
      "   movb $1, %c[answered](%%rbx); jmp 1b;"
      "2: mov %[exit], %%eax; xor %%edi, %%edi; syscall"
#else
      "1: mov x8, %[recvfrom]; mov x1, %[word]; mov x2, 4; mov x4, 0; mov x5, 0;"
      "   ldrh w9, [x1, %[polls]];"
      "3: subs w9, w9, 1; b.mi 4f; isb; ldrb w0, [x1, %[sent]]; cbz w0, 3b;"
      "4: mov x0, 0; mov x3, %[peek]; svc 0; cmp x0, 4; b.ne 2f;"
      "   mov x8, %[recvmsg]; mov x0, 0; add x1, x1, %[header]; mov x2, 0; svc 0;"
      "   cmp x0, 4; b.ne 2f;"
      "   mov x8, %[ioctl]; mov x0, 1; mov x9, %[word]; ldr w1, [x9];"
      "   add x2, x9, %[copy] - %[word]; svc 0; str w0, [x9];"
      "   mov x8, %[close_range]; mov x0, 1; mov w1, -1; mov x2, 0; svc 0;"
      "   strb wzr, [x9, %[sent]];"
      "   mov x8, %[write]; mov x0, 0; mov x1, x9; mov x2, 4; svc 0;"
      "   mov w0, 1; strb w0, [x9, %[answered]]; b 1b;"
      "2: mov x8, %[exit]; mov x0, 0; svc 0"
#endif
      :
      : [recvfrom] "i"(SYS_recvfrom), [recvmsg] "i"(SYS_recvmsg), [ioctl] "i"(SYS_ioctl),
        [close_range] "i"(SYS_close_range), [write] "i"(SYS_write), [exit] "i"(SYS_exit_group),
        [peek] "i"(MSG_PEEK), [sent] "i"(offsetof(Exchange, sent)),
        [answered] "i"(offsetof(Exchange, answered)), [polls] "i"(offsetof(Exchange, polls)),
        [word] "i"(kExchangeAddress), [header] "i"(offsetof(Exchange, header)),
        [copy] "i"(protocol::kGpuCopyAddress)
      : "memory");
  __builtin_unreachable();
}
static_assert(protocol::kGpuCopyFd == 1 && protocol::kGpuCopyParameterFd == 2, "the lowest free");

void ResetExchange(std::span<std::byte> memory, uint16_t polls) {
  Exchange theirs{.polls = polls, .vector = {InHelper(0), sizeof theirs.word}};
  theirs.header.msg_iov = static_cast<iovec*>(InHelper(offsetof(Exchange, vector)));
  theirs.header.msg_iovlen = 1;
  theirs.header.msg_control = InHelper(offsetof(Exchange, control));
  theirs.header.msg_controllen = theirs.control.size();
  std::memcpy(memory.data(), &theirs, sizeof theirs);
}

// Returns its pid, or 0. A fork would have the broker's memory, with every sealed window in it.
pid_t SpawnHelper(int socket, int memory) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, socket, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, memory, STDOUT_FILENO);
  std::array<const char*, 2> argv = {kGpuHelperName.begin(), nullptr};
  // With a restartable sequence, the kernel would jump to an address that it read from memory.
  std::array<const char*, 2> environment = {"GLIBC_TUNABLES=glibc.pthread.rseq=0", nullptr};
  pid_t child = 0;
  const int error =
      posix_spawn(&child, "/proc/self/exe", &actions, nullptr, const_cast<char**>(argv.data()),
                  const_cast<char**>(environment.data()));
  posix_spawn_file_actions_destroy(&actions);
  return error == 0 ? child : 0;
}

}  // namespace

void RunGpuHelper() {
  prctl(PR_SET_NAME, kGpuHelperName.begin());
  if (!Harden(UINT64_MAX).ok() ||
      mmap(InHelper(0), kSharedBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED_NOREPLACE,
           STDOUT_FILENO, 0) != InHelper(0) ||
      syscall(SYS_close_range, 1, ~0U, 0) != 0) {
    _exit(kFailureStatus);
  }
  ServeCalls();
}

absl::StatusOr<std::unique_ptr<GpuHelper>> GpuHelper::Start() {
  ASSIGN_OR_RETURN(SharedMemory memory, SharedMemory::Create("rdmashim-gpu", kSharedBytes,
                                                             SharedMemory::Writers::kAnyone));
  std::array<int, 2> pair = {-1, -1};
  socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair.data());
  UniqueFd ours(pair[0]);
  const UniqueFd theirs(pair[1]);
  const pid_t child = ours && MayKeep(ours.get()) ? SpawnHelper(theirs.get(), memory.fd()) : 0;
  if (child == 0) {
    return absl::ResourceExhaustedError(
        "gpu.strict's helper cannot start; raise the broker's limits on processes and open files");
  }
  return std::make_unique<GpuHelper>(child, std::move(ours), std::move(memory));
}

GpuHelper::~GpuHelper() {
  kill(pid_, SIGKILL);
  TEMP_FAILURE_RETRY(waitpid(pid_, nullptr, 0));
}

bool GpuHelper::IsPolling() const { return missed_ < kMostMisses; }

bool GpuHelper::Receive(int32_t& result) {
  auto& exchange = *reinterpret_cast<Exchange*>(memory_.bytes().data());
  std::atomic_ref(exchange.sent) = 1;
  const auto until = std::chrono::steady_clock::now() + kBrokerPoll;
  bool answered = false;
  while (IsPolling() && !answered && std::chrono::steady_clock::now() < until)
    answered = std::atomic_ref(exchange.answered) != 0;
  missed_ = answered ? 0 : (missed_ + 1) % (kMostMisses + kCallsWithoutPolling);
  return TEMP_FAILURE_RETRY(read(socket_.get(), &result, sizeof result)) == sizeof result;
}

Result GpuHelper::Ioctl(LentFiles files, uint32_t request, std::span<std::byte> copy) {
  const std::span<std::byte> theirs = memory_.bytes().subspan(kCopyOffset, copy.size());
  ResetExchange(memory_.bytes(), IsPolling() ? kHelperPolls : 0);
  std::ranges::copy(copy, theirs.begin());
  const bool sent = SendWithFd(socket_.get(), &request, sizeof request, files.device.get(),
                               files.parameter.get());
  // If the caller dies meanwhile, the last close must be the helper's; see host::ClosesStrangeFds.
  files = {};
  int32_t result = 0;
  if (!sent || !Receive(result)) return -EIO;
  std::ranges::copy(theirs, copy.begin());
  return result;
}

std::unique_ptr<GpuHelper> GpuHelpers::TakeIdle() {
  const MutexLock lock(mutex_);
  if (idle_.empty()) return nullptr;
  std::unique_ptr<GpuHelper> helper = std::move(idle_.back());
  idle_.pop_back();
  return helper;
}

absl::StatusOr<std::unique_ptr<GpuHelper>> GpuHelpers::Take(pid_t thread) {
  std::string cgroups = CgroupsOf(thread);
  // An idle helper is ended if the caller has left its cgroup. One that is dead has hung up.
  while (std::unique_ptr<GpuHelper> idle = TakeIdle()) {
    if (idle->cgroups_ == cgroups && PollNow(idle->socket_.get(), POLLIN) == 0) return idle;
  }
  ASSIGN_OR_RETURN(std::unique_ptr<GpuHelper> helper, GpuHelper::Start());
  if (const absl::Status moved = MoveChildToCgroups(helper->pid_, cgroups); !moved.ok()) {
    return absl::FailedPreconditionError(
        absl::StrCat("gpu.strict's helper would be outside the process's limit on GPU memory (",
                     moved.message(), "); start the sandbox inside that cgroup"));
  }
  helper->cgroups_ = std::move(cgroups);
  return helper;
}

void GpuHelpers::Keep(std::unique_ptr<GpuHelper> helper) {
  const MutexLock lock(mutex_);
  idle_.push_back(std::move(helper));
}

}  // namespace rdmashim::broker
