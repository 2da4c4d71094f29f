// The memory that one process shares with the broker.
//
// The program can write all of it at any moment. The broker copies what it needs once and works on
// the copy; it never reads back what it wrote.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "protocol/answers.h"
#include "protocol/call.h"
#include "protocol/window.h"

namespace rdmashim::protocol {

inline constexpr size_t kMessageBytes = 1024;
inline constexpr size_t kResponseBytes = kRequestBytes;

// What the broker says of a device fd that it opened or adopted.
struct FileInfo {
  // The file's F_SETSIG value, 1 to 63. Neither node sends signals, and the value belongs to the
  // open file, so it shows cheaply whether an fd number still means the same file.
  uint8_t tag;
  uint8_t driver;  // enum rdma_driver_id, or kCmDriver
};
inline constexpr uint8_t kCmDriver = 0xff;
inline constexpr uint8_t kGpuDriver = 0xfe;  // only where it is observed; the file has no such tag

// What the slot's last create_qp made. That command runs in the caller, and no later one tells the
// broker a QP's number. It is only ever shown: no verdict rests on it.
struct NewQp {
  [[nodiscard]] constexpr uint64_t Pack() const {
    return uint64_t{handle} << 32 | 1U << 24 | number;
  }
  static constexpr NewQp Unpack(uint64_t word) {
    return {static_cast<uint32_t>(word >> 32), static_cast<uint32_t>(word & 0xffffff)};
  }

  uint32_t handle;
  uint32_t number;
};

// The outputs of GET_CONTEXT for which the sealed window has no room.
struct ContextFacts {
  uint32_t vectors;  // of completions
  uint64_t core_support;
};

// Only the opener may write to rdma_cm, so an observed process asks the kernel for the broker.
struct CmSeen {
  std::array<std::byte, 512> response;   // the start of the command's own
  std::array<std::byte, 512> addresses;  // a QUERY_ADDR of its id, or of its event's
};

// What [rdma.set] has made of a value, for the trace. One whose two values are equal is none.
struct PathEdit {
  uint8_t setting;  // its place in policy::kPathSettings
  uint8_t asked;
  uint8_t used;
  bool is_applied;
};

// A call that the shim has left for the poller; see broker/dispatch/poller.h.
struct Posted {
  std::atomic<uint64_t> sequence;  // written last
  std::atomic<int32_t> fd;
  std::atomic<Op> op;  // kVerbs or kCm, whose operand is 0
};

// Each side writes a cache line of its own.
struct Polling {
  alignas(64) Posted posted;
  alignas(64) std::atomic<uint32_t> patience_ns;  // how long the shim may spin; 0 with no poller
  std::atomic<int32_t> result;                    // after EINTR, the shim must make the call
  std::atomic<uint64_t> answered;                 // the sequence number of that result
};

struct Slot {
  Polling polling;

  // From the shim.
  uint32_t request_bytes;
  uint32_t refused_early;  // how many like this one the shim has refused since it last sent one
  std::atomic<uint64_t> new_qp;  // a NewQp, until the broker takes it

  // From the broker.
  FileInfo file;
  bool refused;          // the error is not the kernel's
  bool wants_done;       // the ledger waits for this command's Op::kDone
  bool try_again;        // after Op::kDone: the broker's own query may be what made the region busy
  ContextFacts context;  // after the Op::kDone of a command that made one
  uint32_t written_outputs;  // a bit for each attribute that the kernel wrote
  std::array<PathEdit, 6> edits;
  std::array<char, kMessageBytes> message;  // a line for the caller's stderr, or empty

  alignas(8) std::array<std::byte, kRequestBytes> request;
  alignas(8) std::array<std::byte, kResponseBytes> response;
  PortGids gids;  // after kWantsGids
};

// Soft-RoCE's send doorbells that wait to be rung. See docs/architecture.md.
struct Doorbells {
  static constexpr size_t kCapacity = 32;

  static constexpr uint64_t Key(int fd, uint32_t qp_handle) {
    return (static_cast<uint64_t>(fd) + 1) << 32 | qp_handle;
  }
  static constexpr int Fd(uint64_t key) { return static_cast<int>((key >> 32) - 1); }
  static constexpr uint32_t QpHandle(uint64_t key) { return static_cast<uint32_t>(key); }

  // A robust futex: the id of the broker's doorbell thread, until the kernel marks it dead.
  std::atomic<uint32_t> thread;
  std::atomic<uint32_t> pending;                         // a futex: a bit for each full entry
  std::array<std::atomic<uint64_t>, kCapacity> entries;  // a Key, or 0
};

struct Mailbox {
  uint64_t session;
  // Whether the shim may refuse by `rules`. The broker takes that back when the policy changes.
  std::atomic<bool> early_check;
  std::atomic<bool> hides_dmabuf;  // whether GPUs are to say that they cannot export
  std::atomic<bool> sets_gid;      // as in sysfs::View, which an `apply` cannot change
  std::atomic<bool> records_all;   // the log is to have every query, so none may go untold
  std::atomic<uint32_t> changes;   // of the policy, each of which outdates the shim's GID tables
  std::atomic<bool> has_scanned_gids;  // the shim has answered for a second index; only for `why`
  // One more than the status that the process has passed to exit. Only its parent learns that from
  // the kernel. It is only ever shown.
  std::atomic<uint16_t> exit_word;
  alignas(8) std::array<std::byte, 256> rules;  // a policy::RequestRules
  alignas(64) Doorbells doorbells;
  std::array<Slot, kSlots> slots;
  std::array<CmAnswers, CmAnswers::kPlaces> cm_answers;
};

}  // namespace rdmashim::protocol
