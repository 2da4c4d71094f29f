// The shim's state in a process that has used RDMA. Other processes have none.
//
// It lies in memory that fork wipes, and the mailbox and the window are left out of a fork. So a
// child starts afresh, with no lock held, however it was made and whatever its parent was doing.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstdint>

#include "libshim/gid_cache.h"
#include "libshim/result.h"
#include "policy/rules.h"
#include "protocol/mailbox.h"

namespace rdmashim::shim {

// All zeros is its first state.
struct Process {
  // The kernel's default for fs.nr_open. Pages of the table that are never touched cost nothing.
  static constexpr int kMostFds = 1 << 20;

  struct SlotUse {
    std::atomic<pid_t> reader;  // the thread that the broker keeps this slot for, or 0
    uint32_t posts;             // since the last trip
    uint64_t sequence;
  };

  // Null if the process has no state yet. This is the whole cost of a wrapper's pass-through.
  static Process* Peek() { return instance.load(std::memory_order_acquire); }

  // Leaves the status for the broker, as the kernel tells only the parent.
  static void NoteExit(int status);

  // Starts a session with the broker if there is none. Returns 0, or why it could not.
  static Result Attach(Process*& process);

  // Maps the sealed window if it is not there. Returns 0, or why it could not.
  Result MapWindow();

  // What is known of an fd; the tag is 0 if nothing is.
  [[nodiscard]] protocol::FileInfo File(int fd) const {
    if (fd < 0 || fd >= kMostFds) return {};
    return files[static_cast<size_t>(fd)].load(std::memory_order_relaxed);
  }

  static inline constinit std::atomic<Process*> instance = nullptr;

  std::atomic<uint32_t> setting_up;  // a futex
  std::atomic<protocol::Mailbox*> mailbox;
  std::atomic<bool> window_mapped;
  std::atomic<bool> passes_gpu_fds;    // the broker may not take them itself
  std::atomic<bool> sends_gpu_copies;  // it has met gpu.strict
  std::atomic<bool> has_been_refused;
  pid_t pid;
  uint64_t session;
  policy::RequestRules rules;
  std::array<std::atomic<uint64_t>, static_cast<size_t>(policy::Key::kCount)> refusals;

  std::atomic<uint32_t> busy_slots;  // a futex: a bit for each slot
  std::atomic<uint32_t> slot_waiters;
  std::array<SlotUse, protocol::kSlots> slots;

  std::array<std::atomic<uint64_t>, 1024> ready_qps;  // see doorbell.h

  GidCache gids;

  std::atomic<int> highest_fd;
  std::array<std::atomic<protocol::FileInfo>, kMostFds> files;
};

}  // namespace rdmashim::shim
