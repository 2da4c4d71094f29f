// Offsets are in bytes, from the structs of Linux's mlx5_ifc.h that the comments name. All numbers
// are big-endian.
#include "verbs/firmware.h"

#include <endian.h>

#include <algorithm>

#include "verbs/vendor_ids.h"

namespace rdmashim::verbs {
namespace {

using vendor::kDevxCreate;
using vendor::kDevxModify;
using vendor::kDevxOther;
using vendor::kDevxQuery;

// What follows the header.
enum class Body : uint8_t {
  kNothing,
  kNewQp,
  kTransition,
  kDct,
  kMkey,
  kDcParameters,
  kGeneral,
  kSharedKey
};

struct Opcode {
  uint16_t number;
  Name<28> name;
  Key method;
  uint16_t size = 16;  // of its struct, without the list that may follow
  Body body = Body::kNothing;
  Resource creates = Resource::kNone;
  std::optional<QpState> state{};
};

constexpr uint16_t kResetToInit = 0x502;
constexpr uint16_t kInitToRtr = 0x503;

constexpr Opcode Transition(uint16_t number, const char* name, QpState state) {
  return {number, name, kDevxModify, kQpBoxBytes, Body::kTransition, Resource::kNone, state};
}

constexpr auto kOpcodes = std::to_array<Opcode>({
    {kQueryHcaCap, "QUERY_HCA_CAP", kDevxOther},
    {kQueryRoceAddress, "QUERY_ROCE_ADDRESS", kDevxOther},
    {0x762, "QUERY_HCA_VPORT_CONTEXT", kDevxOther},
    {0x842, "QUERY_LAG", kDevxOther},
    {0xb16, "ALLOW_OTHER_VHCA_ACCESS", kDevxOther, 16, Body::kSharedKey},

    {0x200, "CREATE_MKEY", kDevxCreate, 272, Body::kMkey, Resource::kMr},
    {0x400, "CREATE_CQ", kDevxCreate, 272, Body::kNothing, Resource::kCq},
    {0x500, "CREATE_QP", kDevxCreate, kQpBoxBytes, Body::kNewQp, Resource::kQp, QpState::kReset},
    {kCreateDct, "CREATE_DCT", kDevxCreate, 128, Body::kDct, Resource::kQp},
    {0x717, "CREATE_XRQ", kDevxCreate, 16, Body::kNothing, Resource::kSrq},
    {0x800, "ALLOC_PD", kDevxCreate, 16, Body::kNothing, Resource::kPd},
    {0x90c, "CREATE_RMP", kDevxCreate, 16, Body::kNothing, Resource::kSrq},
    {0xa00, "CREATE_GENERAL_OBJECT", kDevxCreate, 16, Body::kGeneral},

    Transition(kResetToInit, "RST2INIT_QP", QpState::kInit),
    Transition(0x50e, "INIT2INIT_QP", QpState::kInit),
    Transition(kInitToRtr, "INIT2RTR_QP", QpState::kRtr),
    Transition(0x504, "RTR2RTS_QP", QpState::kRts),
    Transition(0x505, "RTS2RTS_QP", QpState::kRts),
    {kQpToError, "2ERR_QP", kDevxModify, 16, Body::kNothing, Resource::kNone, QpState::kError},
    {0x50a, "2RST_QP", kDevxModify, 16, Body::kNothing, Resource::kNone, QpState::kReset},
    {0x726, "SET_XRQ_DC_PARAMS_ENTRY", kDevxModify, 48, Body::kDcParameters},

    {0x201, "QUERY_MKEY", kDevxQuery},
    {0x402, "QUERY_CQ", kDevxQuery},
    {kQueryQp, "QUERY_QP", kDevxQuery},
    {0x713, "QUERY_DCT", kDevxQuery},
});

// enum mlx5_qp_optpar: the optional fields that a transition gives.
constexpr uint32_t kGivesAlternatePath = 1U << 0;
constexpr uint32_t kGivesPkey = 1U << 4;
constexpr uint32_t kGivesPath = 1U << 7;
constexpr uint32_t kGivesDscp = 1U << 17;

uint8_t Byte(Bytes bytes, size_t offset) { return Load<uint8_t>(bytes, offset); }
uint16_t Big16(Bytes bytes, size_t offset) { return be16toh(Load<uint16_t>(bytes, offset)); }
uint32_t Big32(Bytes bytes, size_t offset) { return be32toh(Load<uint32_t>(bytes, offset)); }
uint32_t Low24(Bytes bytes, size_t offset) { return Big32(bytes, offset) & 0xffffff; }

// From three bits that stand for read, write and atomic, in that order from the highest.
uint32_t RightsIn(unsigned bits) {
  return ((bits & 4) != 0 ? kAccessRemoteRead : 0) | ((bits & 2) != 0 ? kAccessRemoteWrite : 0) |
         ((bits & 1) != 0 ? kAccessRemoteAtomic : 0);
}

// ads_bits. What firmware reads without a bit in the mask is not published, so a field counts
// whenever it is not zero.
FirmwarePath ParseAddressPath(Bytes bytes, size_t at, uint32_t mask) {
  FirmwarePath path = {.grh = (Byte(bytes, at + 5) & 0x80) != 0,
                       .dlid = Big16(bytes, at + 6),
                       .dgid = Load<Gid>(bytes, at + 16),
                       .port = Byte(bytes, at + 37)};
  const bool has_mac = (Big16(bytes, at + 38) | Big32(bytes, at + 40)) != 0;
  path.has_destination = (mask & kGivesPath) != 0 || path.NamesPeer() || has_mac;
  const auto field = [&](unsigned value, bool given = false) {
    return value != 0 || given || path.has_destination ? std::optional<uint8_t>(value)
                                                       : std::nullopt;
  };
  path.sgid_index = field(Byte(bytes, at + 9));
  path.traffic_class = field(Big16(bytes, at + 12) >> 4 & 0xff);
  path.dscp = field(Byte(bytes, at + 33) & 0x3f, (mask & kGivesDscp) != 0);
  path.priority = field(Byte(bytes, at + 36) >> 4 & 7);
  path.service_level = field(Byte(bytes, at + 36) & 0xf);
  const uint16_t pkey_index = Big16(bytes, at + 2);
  if (pkey_index != 0 || (mask & kGivesPkey) != 0) path.pkey_index = pkey_index;
  return path;
}

// qpc_bits, which lies at the same place in each command and answer that has it.
void ParseQpContext(Bytes bytes, uint32_t mask, Inbox& inbox) {
  inbox.paths = {
      ParseAddressPath(bytes, 48, mask),
      ParseAddressPath(bytes, 92, (mask & kGivesAlternatePath) != 0 ? kGivesPath | kGivesPkey : 0)};
  // The packets would stay in the NIC, whatever peer the path names.
  if (((Byte(bytes, 48) | Byte(bytes, 92)) & 0x80) != 0) inbox.fault = "a forced loopback";
  inbox.access = RightsIn(Byte(bytes, 170) >> 5);
  inbox.peer_qp = Low24(bytes, 44);
  inbox.next_send_psn = Low24(bytes, 144);
  inbox.next_receive_psn = Low24(bytes, 172);
}

void ParseQpType(Bytes bytes, Inbox& inbox) {
  constexpr auto kTypes = std::to_array<std::pair<uint8_t, uint64_t>>({{0, IB_UVERBS_QPT_RC},
                                                                       {1, IB_UVERBS_QPT_UC},
                                                                       {2, IB_UVERBS_QPT_UD},
                                                                       {3, IB_UVERBS_QPT_XRC_INI},
                                                                       {5, IB_UVERBS_QPT_DRIVER}});
  for (const auto& [number, type] : kTypes) {
    if (number == Byte(bytes, 25)) inbox.qp_type = type;
  }
  if (!inbox.qp_type) inbox.fault = "a special type of QP";
}

// create_dct_in_bits
void ParseDct(Bytes bytes, Inbox& inbox) {
  inbox.qp_type = IB_UVERBS_QPT_DRIVER;
  inbox.access = RightsIn(Byte(bytes, 29) >> 1);
  inbox.paths = {{.port = Byte(bytes, 57),
                  .pkey_index = Big16(bytes, 58),
                  .sgid_index = Byte(bytes, 61),
                  .traffic_class = Byte(bytes, 44),
                  .dscp = Byte(bytes, 71) & 0x3f,
                  .priority = Byte(bytes, 70) & 7}};
}

// create_mkey_in_bits
void ParseMkey(Bytes bytes, Inbox& inbox) {
  const unsigned flags = Byte(bytes, 18);
  constexpr auto kRights = std::to_array<std::pair<unsigned, uint32_t>>(
      {{0x80, kAccessAllRemote},  // UMR, by which a work request can give the key any right
       {0x40, kAccessRemoteAtomic},
       {0x20, kAccessRemoteWrite},
       {0x10, kAccessRemoteRead}});
  for (const auto& [bit, rights] : kRights) inbox.access |= (flags & bit) != 0 ? rights : 0;
  // Pages of a UMEM, the two kinds of list of other keys, and device memory.
  constexpr auto kModes = std::to_array<unsigned>({1, 2, 3, 5});
  if (std::ranges::count(kModes, (Byte(bytes, 16) & 0x1cU) | (flags & 3)) == 0) {
    inbox.fault = "a key to physical memory or to another function";
  }
}

// This layout is UCX's, as the kernel has no struct for the command.
void ParseDcParameters(Bytes bytes, Inbox& inbox) {
  inbox.qp_type = IB_UVERBS_QPT_DRIVER;
  for (const size_t at : {21U, 22U, 23U}) {
    const auto level = static_cast<uint8_t>(Byte(bytes, at) & 0xf);
    inbox.paths.push_back(
        {.pkey_index = Big16(bytes, 18), .service_level = level, .priority = level});
  }
}

void ParseBody(Bytes bytes, Body body, Inbox& inbox) {
  constexpr uint16_t kReservedQpNumbers = 0x2c;
  switch (body) {
    case Body::kNothing:
      break;
    case Body::kNewQp:
    case Body::kTransition:
      if (body == Body::kNewQp || Byte(bytes, 25) != 0) ParseQpType(bytes, inbox);
      ParseQpContext(bytes,
                     Big32(bytes, 16) | (inbox.opcode == kResetToInit ? kGivesPkey : 0) |
                         (inbox.opcode == kInitToRtr ? kGivesPath : 0),
                     inbox);
      break;
    case Body::kDct:
      return ParseDct(bytes, inbox);
    case Body::kMkey:
      return ParseMkey(bytes, inbox);
    case Body::kDcParameters:
      return ParseDcParameters(bytes, inbox);
    case Body::kGeneral:
      // UCX's connection manager tries a block of these as it starts.
      inbox.probe = Big16(bytes, 6) == kReservedQpNumbers;
      if (!inbox.probe) inbox.fault = "an unknown type of object";
      break;
    case Body::kSharedKey:
      inbox.probe = true;  // UCX tries it as it opens each device
      inbox.fault = "a key for another function";
      break;
  }
}

}  // namespace

Path FirmwarePath::On(Link link) const {
  const bool infiniband = link == Link::kInfiniBand;
  const bool only_dscp = link == Link::kRoceV2;
  return {.dgid = dgid,
          .dlid = infiniband ? dlid : uint16_t{0},
          .is_global = grh || !infiniband,
          .sgid_index = sgid_index.value_or(0),
          .traffic_class =
              static_cast<uint8_t>(only_dscp ? dscp.value_or(0) << 2 : traffic_class.value_or(0)),
          .service_level = (infiniband ? service_level : priority).value_or(0),
          .port = std::max<uint8_t>(port, 1),
          .only_dscp = only_dscp};
}

Inbox Inbox::Parse(Bytes bytes) {
  Inbox inbox = {.opcode = Big16(bytes, 0)};
  const auto* row = std::ranges::find(kOpcodes, inbox.opcode, &Opcode::number);
  if (row == kOpcodes.end()) return {.opcode = inbox.opcode, .fault = "an unknown opcode"};
  inbox.name = row->name.c_str();
  inbox.method = row->method;
  inbox.creates = row->creates;
  inbox.state = row->state;
  inbox.qp_number = Low24(bytes, 8);
  ParseBody(bytes, row->body, inbox);
  if (bytes.size() < row->size) inbox.fault = "a short inbox";
  // The kernel passes any opcode on with this, for another function to run.
  if (Big16(bytes, 4) != 0) {
    inbox.fault = "a tunnelled command";
    inbox.probe = false;
  }
  return inbox;
}

std::optional<Inbox> Inbox::Of(const Request& request) {
  if (!request.MayHave(Role::kInbox) || request.FindParam(Role::kInbox) == nullptr)
    return std::nullopt;
  Inbox inbox = Parse(request.Read(Role::kInbox).value_or(Bytes()));
  if (request.Is(inbox.method) ||
      (request.Is(vendor::kDevxAsyncQuery) && inbox.method == kDevxQuery))
    return inbox;
  return Inbox{inbox.opcode, inbox.name,
               inbox.name == nullptr ? inbox.fault : "another method's opcode"};
}

Inbox Inbox::ParseQueriedQp(Bytes outbox) {
  using enum QpState;
  constexpr auto kStates = std::to_array({kReset, kInit, kRtr, kRts, kSqe, kSqd, kError, kSqd});
  Inbox inbox;
  ParseQpType(outbox, inbox);
  ParseQpContext(outbox, kGivesPath | kGivesPkey, inbox);
  const size_t state = Byte(outbox, 24) >> 4;
  inbox.state = state < kStates.size() ? kStates[state] : kSqd;  // suspended, and may resume
  return inbox;
}

void StoreFirmwarePath(size_t which, const FirmwarePath& path, std::span<std::byte> inbox) {
  // A field lies within the 16 bits that end with byte `last`.
  const auto store = [&](size_t last, unsigned shift, unsigned mask, std::optional<uint8_t> value) {
    if (!value) return;
    const unsigned rest = Big16(inbox, last - 1) & ~(mask << shift);
    Store(inbox.subspan(last - 1), htobe16(static_cast<uint16_t>(rest | (*value & mask) << shift)));
  };
  const Body body = std::ranges::find(kOpcodes, Big16(inbox, 0), &Opcode::number)->body;
  if (body == Body::kDcParameters) {
    const uint8_t asked = Byte(inbox, 21 + which) & 0xf;
    return store(21 + which, 0, 0xf, path.priority != asked ? path.priority : path.service_level);
  }
  const bool is_dct = body == Body::kDct;
  const size_t at = which == 0 ? 48 : 92;
  store(is_dct ? 61 : at + 9, 0, 0xff, path.sgid_index);
  store(is_dct ? 44 : at + 13, is_dct ? 0 : 4, 0xff, path.traffic_class);
  store(is_dct ? 71 : at + 33, 0, 0x3f, path.dscp);
  store(is_dct ? 70 : at + 36, is_dct ? 0 : 4, 7, path.priority);
  if (!is_dct) store(at + 36, 0, 0xf, path.service_level);
}

// query_roce_address_in_bits
std::pair<unsigned, unsigned> SlotOfRoceAddress(Bytes inbox) {
  return {std::max(Byte(inbox, 11) & 0xfU, 1U), Big16(inbox, 8)};
}

void StoreRoceAddressIndex(uint16_t index, std::span<std::byte> inbox) {
  Store(inbox.subspan(8), htobe16(index));
}

std::array<std::byte, 16> InboxForQp(uint16_t opcode, uint32_t qp_number) {
  std::array<std::byte, 16> inbox{};
  Store(inbox, htobe16(opcode));
  Store(std::span(inbox).subspan(8), htobe32(qp_number));
  return inbox;
}

uint32_t CreatedQpNumber(Bytes outbox) { return Low24(outbox, 8); }

std::span<std::byte> RoceAddressIn(std::span<std::byte> outbox) {
  return outbox.subspan(std::min<size_t>(outbox.size(), 16));
}

}  // namespace rdmashim::verbs
