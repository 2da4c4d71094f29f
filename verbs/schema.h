// The vocabulary of the command tables.
//
// A command that has no row does not reach the kernel, and neither does an attribute that its row
// lacks. A row says where the command runs, what kind each attribute is (its bytes do not tell),
// and which bytes mean something to the policy. Rows hold no pointers, so that the tables cost the
// shim no relocations.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "verbs/abi.h"

namespace rdmashim::verbs {

// A vector of fixed capacity. A table that overfills one does not compile.
template <typename T, size_t kCapacity>
class List {
 public:
  constexpr List() = default;
  constexpr List(std::initializer_list<T> items) {
    for (const T& item : items) push_back(item);
  }
  constexpr void push_back(const T& item) { items_[size_++] = item; }
  [[nodiscard]] constexpr const T* begin() const { return items_.data(); }
  [[nodiscard]] constexpr const T* end() const { return items_.data() + size_; }
  [[nodiscard]] constexpr size_t size() const { return size_; }

 private:
  size_t size_ = 0;
  std::array<T, kCapacity> items_{};
};

template <size_t kCapacity>
class Name {
 public:
  constexpr Name() = default;
  constexpr Name(const char* text) {  // NOLINT(google-explicit-constructor): for the tables
    for (size_t i = 0; (text_[i] = text[i]) != '\0'; ++i) {
    }
  }
  [[nodiscard]] constexpr const char* c_str() const { return text_.data(); }
  [[nodiscard]] constexpr std::string_view view() const { return text_.data(); }

 private:
  std::array<char, kCapacity> text_{};
};

enum class Kind : uint8_t {
  kIn,         // bytes that the kernel reads: inline up to 8, else behind a pointer
  kHandle,     // an existing object
  kFd,         // one of the caller's fds
  kOut,        // a buffer that the kernel writes
  kNew,        // a handle or fd that the kernel writes into the attribute itself
  kNewHandle,  // the same, known to be no fd, so that the broker can run the command
  kMember,     // no attribute: some bytes of a kIn
};

constexpr bool IsOutput(Kind kind) {
  return kind == Kind::kOut || kind == Kind::kNew || kind == Kind::kNewHandle;
}

// What the kernel does without an output, which decides where a sealed request has it; see
// layout.h.
enum class Presence : uint8_t {
  kMandatory,  // it fails the command before it acts
  kOptional,
  kLeftOut,  // optional, and the sealed request does without it
};

// What a parameter means, whichever command and form carries it.
enum class Role : uint8_t {
  kNone,
  kMask,    // says which other parameters count; see Param::When
  kHandle,  // the object that the command acts on
  kAccess,
  kStart,
  kIova,  // the address by which the NIC knows a region's start
  kLength,
  kDmabufFd,
  kBuffer,  // a BufferDescriptor
  kQueue,   // the address of memory that the driver pins for a queue
  kDepth,   // the entries of a CQ, or the work requests of a QP's send queue
  kInlineBytes,
  kQpType,
  kSrqType,
  kRss,  // if present, and with one of Param::bits if it has any, the QP has no queues of its own
  kDriverQp,  // if not zero, the QP is of the vendor's own type, whatever kQpType says
  kQkey,
  kPkeyIndex,
  kServiceLevel,
  kPath,  // an ib_uverbs_qp_dest or an ib_uverbs_ah_attr, as its Format says
  kGroupGid,
  kGroupLid,
  kQpNumber,   // rdma_cm: the QP to connect
  kWorkCount,  // work requests and scatter entries that a post carries
  kUsesRaw,    // if not zero, the command needs Feature::kRawPacket
  kUsesDevx,   // if not zero, the command needs Feature::kDevx
  kInbox,      // a command to mlx5's firmware; see firmware.h
  kResponse,   // rdma_cm: the address of the response
  kSource,
  kDestination,
  kOptionValue,
  kOptionLength,
  kChannel,  // the fd of a CQ's completion channel; in rdma_cm, of another event channel
  kCount,
};

// How a parameter is shown.
enum class Format : uint8_t {
  kDecimal,
  kHex,
  kAccess,
  kQpType,
  kQpState,
  kGid,
  kSockaddr,
  kQpDest,
  kAhAttr,
  kInbox
};

struct Param {
  Name<20> name;  // empty: not shown
  uint16_t attr = 0;
  Kind kind = Kind::kIn;
  Role role = Role::kNone;
  Format format = Format::kDecimal;
  Presence presence = Presence::kMandatory;
  bool zero_if_absent = false;
  uint16_t offset = 0;
  uint16_t size = 0;
  uint32_t when = 0;
  uint32_t bits = 0;

  [[nodiscard]] constexpr Param As(Role meaning, Format shown = Format::kDecimal) const {
    Param param = *this;
    param.role = meaning;
    param.format = shown;
    return param;
  }
  [[nodiscard]] constexpr Param Shown(Format shown) const { return As(role, shown); }

  // The kernel reads this parameter only if the command's Role::kMask has one of these bits.
  [[nodiscard]] constexpr Param When(uint32_t mask) const {
    Param param = *this;
    param.when = mask;
    return param;
  }

  // Only these bits carry the role.
  [[nodiscard]] constexpr Param Bits(uint32_t mask) const {
    Param param = *this;
    param.bits = mask;
    return param;
  }

  [[nodiscard]] constexpr Param Is(Presence how) const {
    Param param = *this;
    param.presence = how;
    return param;
  }

  // An input that the policy reads is always sealed, so that the verdict does not rest on the
  // kernel's default: if absent, as `default_size` zero bytes.
  [[nodiscard]] constexpr Param ZeroIfAbsent(uint16_t default_size) const {
    Param param = *this;
    param.zero_if_absent = true;
    param.size = default_size;
    return param;
  }
};

// What the ledger counts. Regions add to kPinnedBytes, and a DEVX UMEM adds to nothing else.
enum class Resource : uint8_t {
  kNone,
  kContext,
  kPd,
  kMr,
  kCq,
  kQp,
  kSrq,
  kAh,
  kPinnedBytes,
  kCount
};

enum class Feature : uint8_t {
  kNone,
  kRawPacket,
  kFlowSteering,
  kDevx,
  kUnvettedDevx,
  kMemoryWindow,
  kXrc
};

enum class Executor : uint8_t {
  kCaller,  // from the sealed window
  kBroker,
};

enum class Family : uint8_t { kMethod, kLegacy, kCm };

inline constexpr uint8_t kAnyDriver = 0xff;

struct Key {
  Family family = Family::kMethod;
  uint8_t driver = kAnyDriver;
  uint32_t id = 0;  // object and method, legacy command number, or rdma_cm command number

  friend constexpr auto operator<=>(const Key&, const Key&) = default;
};

constexpr Key MethodKey(uint16_t object, uint16_t method, uint8_t driver = kAnyDriver) {
  return {Family::kMethod, driver, uint32_t{object} << 16 | method};
}
constexpr Key LegacyKey(uint32_t command) { return {Family::kLegacy, kAnyDriver, command}; }
constexpr Key ExtendedKey(uint32_t command) {
  return LegacyKey(IB_USER_VERBS_CMD_FLAG_EXTENDED | command);
}
constexpr Key CmKey(uint32_t command) { return {Family::kCm, kAnyDriver, command}; }

inline constexpr size_t kMaxParams = 28;
using Params = List<Param, kMaxParams>;
using ParamSet = uint32_t;  // a bit for each of a row's
static_assert(kMaxParams <= 32);

// The core numbers its attributes from 0, and vendors from kVendor. No two ids in the tables have
// the same hash, but one that a program makes up may have any.
inline constexpr size_t kAttributeHashes = 64;
constexpr size_t HashAttribute(uint16_t id) { return id % 32 + (id >= kVendor ? 32 : 0); }
using AttributeIndex = std::array<uint8_t, kAttributeHashes>;  // places from 1; 0 for none

struct Command {
  Name<40> name;
  Key key;
  Executor executor = Executor::kCaller;
  Feature feature = Feature::kNone;
  Resource creates = Resource::kNone;
  Resource destroys = Resource::kNone;
  bool is_destroy = false;

  // Legacy and rdma_cm commands: the sizes of the core structs, and whether a vendor's payload
  // follows them in a write().
  uint16_t request_size = 0;
  uint16_t response_size = 0;
  bool has_payload = false;

  // The table fills these in, to save searches.
  std::array<ParamSet, static_cast<size_t>(Role::kCount)> with_role{};
  ParamSet with_default = 0;  // see Param::ZeroIfAbsent
  AttributeIndex declarations{};
  bool has_extensions = false;

  Params params;

  [[nodiscard]] constexpr Command InBroker() const {
    Command command = *this;
    command.executor = Executor::kBroker;
    return command;
  }
  [[nodiscard]] constexpr Command Uses(Feature used) const {
    Command command = *this;
    command.feature = used;
    return command;
  }
  [[nodiscard]] constexpr Command Creates(Resource resource) const {
    Command command = *this;
    command.creates = resource;
    return command;
  }
  // Destroys run in the broker, so that the ledger sees their result. A region's runs in the
  // caller: it may unpin GPU memory, and NVIDIA's driver looks for the pin among the calling
  // process's.
  [[nodiscard]] constexpr Command Destroys(Resource resource = Resource::kNone) const {
    Command command = resource == Resource::kMr ? *this : InBroker();
    command.destroys = resource;
    command.is_destroy = true;
    return command;
  }
  [[nodiscard]] constexpr Command WithPayload() const {
    Command command = *this;
    command.has_payload = true;
    return command;
  }
};

// What one vendor adds to a core command.
struct Extension {
  uint8_t driver = kAnyDriver;
  Key command;
  List<Param, 4> params;
};

// Where a vendor's library makes address handles by itself, with no command.
enum class OwnHandles : uint8_t { kNever, kOnInfiniBand, kAlways };

// Where each creation's payload has the address of memory that the driver pins. Most pin some of it
// without write access, which would succeed on the sealed window.
struct QueueOffsets {
  List<uint8_t, 3> cq{};
  List<uint8_t, 3> qp{};  // and work queues
  List<uint8_t, 3> srq{};
  List<uint8_t, 3> raw_packet_qp{};  // further ones
  bool ignores_length = false;  // the driver reads its whole struct, however short the payload is
};

// For what a driver counts bytes and retransmissions.
enum class Counting : uint8_t { kNothing, kQps, kPorts };

// What a vendor's library hands to the NIC by itself, as the program has asked for it, and so past
// [rdma.set]. The other libraries send by an address handle's number, which the driver resolves.
enum class LibraryWrites : uint8_t {
  kNothing,
  kDatagramPaths,  // the GID index, traffic class and service level, in each UD or DC work request
  kLevelsToo,      // those, and a connected QP's service level in its doorbell
};

// A driver whose source has been read for what the broker relies on: that the payloads of the
// commands which the broker runs hold no address and no fd. Other drivers' nodes are not opened.
struct Vendor {
  // Whether its queues are in the program's memory, and so count against RLIMIT_MEMLOCK.
  [[nodiscard]] constexpr bool PinsQueues() const { return queues.cq.size() != 0; }

  Name<12> name;
  uint8_t driver = kAnyDriver;
  bool shared_doorbell = false;  // any process may ring an empty post_send for another
  bool live_psns = false;        // query_qp gives a connected QP's next sequence numbers
  Counting counting = Counting::kNothing;
  OwnHandles own_address_handles = OwnHandles::kNever;
  LibraryWrites library_writes = LibraryWrites::kNothing;
  bool writes_read_only_pages = false;  // the NIC writes to a queue that is pinned for reading
  QueueOffsets queues{};
};

}  // namespace rdmashim::verbs
