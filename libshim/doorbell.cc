#include "libshim/doorbell.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>

namespace rdmashim::shim {
namespace {

using protocol::Doorbells;

// A context's handles are small and dense.
size_t Hash(int fd, uint32_t qp_handle) { return qp_handle + static_cast<size_t>(fd) * 331; }

std::atomic<uint64_t>& ReadyEntry(Process& process, int fd, uint32_t qp_handle) {
  return process.ready_qps[Hash(fd, qp_handle) % process.ready_qps.size()];
}

bool IsRealTime() {
  const Result policy = Syscall(SYS_sched_getscheduler, 0) & ~SCHED_RESET_ON_FORK;
  return policy == SCHED_FIFO || policy == SCHED_RR || policy == SCHED_DEADLINE;
}

}  // namespace

void MarkQp(Process& process, int fd, uint32_t qp_handle, bool ready) {
  ReadyEntry(process, fd, qp_handle) = ready ? Doorbells::Key(fd, qp_handle) : 0;
}

void ForgetQps(Process& process, int fd) {
  for (std::atomic<uint64_t>& entry : process.ready_qps) {
    if (Doorbells::Fd(entry) == fd) entry = 0;
  }
}

bool RingWithoutWaiting(Process& process, int fd, uint32_t qp_handle) {
  Doorbells& doorbells = process.mailbox.load()->doorbells;
  const uint64_t key = Doorbells::Key(fd, qp_handle);
  const uint32_t thread = doorbells.thread;
  if (ReadyEntry(process, fd, qp_handle) != key || thread == 0 ||
      (thread & FUTEX_OWNER_DIED) != 0) {
    return false;
  }
  // A real-time thread that goes on to spin would keep the doorbell thread off its core. On the
  // slow way it waits. With a ring pending, that thread has been woken by one that was not
  // real-time.
  if (doorbells.pending == 0 && IsRealTime()) return false;
  for (size_t probe = 0; probe < Doorbells::kCapacity; ++probe) {
    const size_t index = (Hash(fd, qp_handle) + probe) % Doorbells::kCapacity;
    uint64_t found = 0;
    if (!doorbells.entries[index].compare_exchange_strong(found, key) && found != key) continue;
    if (doorbells.pending.fetch_or(1U << index) == 0) {
      Syscall(SYS_futex, &doorbells.pending, FUTEX_WAKE, 1);
    }
    return true;
  }
  return false;
}

}  // namespace rdmashim::shim
