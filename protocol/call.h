// How the shim calls the broker: with an ioctl that the filter traps.
//
// ioctl takes three arguments, but a notification carries all six registers:
//
//   fd, request, operand, Selector(op, slot), session, sequence
//
// The broker trusts none of them.
#pragma once

#include <cstdint>
#include <string_view>

namespace rdmashim::protocol {

// Raise it when a layout or a number that the shim shares with the broker changes. A shim and a
// broker of different versions refuse to work together.
inline constexpr uint16_t kVersion = 11;

// The ioctl request of every op that is no real call. No driver uses this type byte with this size.
inline constexpr uint32_t kCallRequest = 0x3ffffd01;

// The filter itself answers an ioctl with this request, and a munmap of this address, with
// kConfinedErrno or, if it only observes, kObservedErrno. So the answer outlives the broker.
inline constexpr uint32_t kProbeRequest = 0x3ffffd02;
inline constexpr uint64_t kProbeAddress = 0x3ffffd03;
inline constexpr int kConfinedErrno = 0xd5d;
inline constexpr int kObservedErrno = 0xd5c;

// Results that no real call has: they lie above every errno.
inline constexpr int kUnknownFile = 0xd5e;  // the broker lacks a file: pass it, and call again
inline constexpr int kVersionMismatch = 0xd5f;
inline constexpr int kRefusedInStatus = 0xd60;  // the shim is to say so as the NVIDIA driver would
inline constexpr int kAsksForMemory = 0xd61;    // the broker may not read the caller's memory
inline constexpr int kAsksForMaps = 0xd62;      // or its maps
inline constexpr int kAsksForCopy = 0xd63;      // gpu.strict is on: use kGpuCopy or kGpuSealed
inline constexpr int kAsksForSealed = 0xd6e;    // kGpuCopy's call must be made by kGpuSealed
inline constexpr int kWithheld =
    0xd6f;  // the control has not run, and is to seem to have succeeded

enum class Op : uint8_t {
  // Without a session.
  kHello,         // kView, for a new image; operand: Fingerprint or 0. EXDEV: another policy
  kLookupNode,    // operand: a device number. ENOENT: hidden. ENODEV: none of ours
  kLookupFolder,  // operand: the inode of a device's folder in /sys. ENOENT: hidden
  kView,          // returns the memfd of a sysfs::View
  kFinish,        // PID 1 is about to exit, and so to kill the broker
  kOpenFile,      // fd: an O_PATH fd of a file that Landlock has no rule for; operand: open flags
  kNetlink,  // the real socket call, for RDMA netlink: the shim will make the socket look like one
  kAttach,   // starts a session; returns the mailbox's memfd

  // With a session.
  kWindow,      // returns the window's memfd
  kAwaitEvent,  // returns once the rdma_cm file is readable; operand: a CmFileChoice

  // With a session and a slot.
  kOpenNode,      // fd: the open flags; operand: a device number; returns the program's fd
  kOpenFdSocket,  // returns a socket, over which the shim sends a device fd...
  kAdopt,         // ...that the broker then files under `fd`
  kClose,         // the program closed `fd`
  kVerbs,         // the broker runs the slot's uverbs request; operand: 0 or kWantsGids
  kCm,            // the broker runs the slot's rdma_cm request; operand: a CmFileChoice
  kSealed,  // the real RDMA_VERBS_IOCTL: the broker seals the slot's request and lets it go on
  kDone,    // the kSealed call has returned; operand: its errno, or 0

  kGpu,         // the real NVIDIA ioctl: the broker reads its argument and lets it go on
  kPassMaps,    // after kOpenFdSocket, with the maps of a thread that lives until kSealed returns
  kPassMemory,  // after kOpenFdSocket, with /proc/self/mem
  kExport,      // after kOpenFdSocket, with a GPU, nvidiactl and a dma-buf; operand: the escape's
                // request

  // Without a session. Puts the process and its descendants under a further policy. `fd` is a memfd
  // with the options of `rdmashim run`, each ended by a NUL, then a NUL, then the policy's text.
  // EXDEV: this sandbox cannot. EINVAL: the memfd now begins with the reason.
  kNarrow,

  // With a session and a slot, whose request has an NVIDIA escape's argument.
  kGpuCopy,    // the broker has it run; operand: a GpuCopy. It may follow kOpenFdSocket, with the
               // two fds
  kGpuSealed,  // the real ioctl: the broker seals the argument and lets it go on

  // With a session. The get_event that made this thread's last kAwaitEvent has failed.
  kEndWait,

  // Without a session. Returns what entering the sandbox took from its first process: a mask of
  // capabilities, with the bits below.
  kLosses,

  // Without a session; operand: a GidSlot. Returns the host's index of what the sandbox has there.
  // ENODATA: nothing. ENOENT: rdma.set.gid has no say on that port.
  kLookupGid,
  kCount,
};

// An observed process makes each call itself, and ignores the result of these, by which it tells
// the broker:
//
//   kAdopt  it has `fd`; operand: the device number, if it has just opened it
//   kVerbs  it is about to run the slot's request
//   kDone   it has run it; the response has the outputs; operand: the request's errno, or 0
//   kCm     it has run the slot's request; the response is a CmSeen
//   kGpu    it is about to make an ioctl; operand: the request, and above that the subcommand

// With a QUERY_GID_ENTRY: the slot is to get the whole table of that port too.
inline constexpr uint64_t kWantsGids = 1;

inline constexpr uint64_t kNoNewPrivileges = 1 << 29;
inline constexpr uint64_t kUnderLandlock = 1 << 30;

// A blocking get_event keeps the file that it began on, though another thread closes `fd`.
enum CmFileChoice : uint8_t {
  kFileOfFd,
  kFileOfWait,  // that of this thread's last kAwaitEvent
};

// An entry of a GID table, as a path in /sys names it.
struct GidSlot {
  // FNV-1a. A process whose devices' names collide only misleads itself.
  static constexpr uint64_t HashOf(std::string_view name) {
    uint64_t hash = 0xcbf29ce484222325;
    for (const char letter : name) hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001b3;
    return (hash ^ hash << 24) >> 24;
  }
  [[nodiscard]] constexpr uint64_t Pack() const {
    return device << 24 | uint64_t{port} << 16 | index;
  }
  static constexpr GidSlot Unpack(uint64_t word) {
    return {word >> 24, static_cast<uint8_t>(word >> 16), static_cast<uint16_t>(word)};
  }

  uint64_t device;  // HashOf its name
  uint8_t port;
  uint16_t index;
};

inline constexpr uint64_t kSelectorMagic = 0x52534d21;

struct Selector {
  uint16_t version = kVersion;
  Op op = Op::kCount;
  uint8_t slot = 0;

  [[nodiscard]] constexpr uint64_t Pack() const {
    return kSelectorMagic << 32 | uint64_t{version} << 16 | uint64_t{slot} << 8 |
           static_cast<uint8_t>(op);
  }

  // A call that did not come from the shim has whatever was left in the register.
  static constexpr bool IsOne(uint64_t word) { return word >> 32 == kSelectorMagic; }

  static constexpr Selector Unpack(uint64_t word) {
    return {static_cast<uint16_t>(word >> 16), static_cast<Op>(word & 0xff),
            static_cast<uint8_t>(word >> 8)};
  }
};

// With this as its fourth argument, a verbs ioctl passes the filter of an observed process.
inline constexpr uint64_t kAlreadyTold = Selector{}.Pack();

}  // namespace rdmashim::protocol
