#include "verbs/describe.h"

#include <algorithm>
#include <cerrno>
#include <cinttypes>

#include "verbs/address.h"
#include "verbs/firmware.h"

namespace rdmashim::verbs {
namespace {

struct Label {
  uint32_t value;
  Name<20> name;
};

constexpr auto kAccessBits = std::to_array<Label>({
    {kAccessLocalWrite, "local_write"},
    {kAccessRemoteWrite, "remote_write"},
    {kAccessRemoteRead, "remote_read"},
    {kAccessRemoteAtomic, "remote_atomic"},
    {kAccessMwBind, "mw_bind"},
    {1U << 5, "zero_based"},
    {kAccessOnDemand, "on_demand"},
    {1U << 7, "hugetlb"},
    {1U << 8, "flush_global"},
    {1U << 9, "flush_persistent"},
    {1U << 20, "relaxed_ordering"},
});

constexpr auto kQpTypes = std::to_array<Label>({
    {IB_UVERBS_QPT_RC, "rc"},
    {IB_UVERBS_QPT_UC, "uc"},
    {IB_UVERBS_QPT_UD, "ud"},
    {IB_UVERBS_QPT_RAW_PACKET, "raw_packet"},
    {IB_UVERBS_QPT_XRC_INI, "xrc_ini"},
    {IB_UVERBS_QPT_XRC_TGT, "xrc_tgt"},
    {IB_UVERBS_QPT_DRIVER, "driver"},
});

constexpr auto kQpStates = std::to_array<Label>(
    {{0, "reset"}, {1, "init"}, {2, "rtr"}, {3, "rts"}, {4, "sqd"}, {5, "sqe"}, {6, "err"}});

void AddEnum(Text& text, std::span<const Label> labels, uint64_t value) {
  const auto label = std::ranges::find(labels, value, &Label::value);
  label == labels.end() ? text.Add("%" PRIu64, value) : text.Add("%s", label->name.c_str());
}

void AddFlags(Text& text, std::span<const Label> labels, uint64_t value) {
  const char* separator = "";
  for (const Label& label : labels) {
    if ((value & label.value) == 0) continue;
    text.Add("%s%s", separator, label.name.c_str());
    separator = "|";
    value &= ~uint64_t{label.value};
  }
  if (value != 0 || *separator == '\0') text.Add("%s%#" PRIx64, separator, value);
}

void AddSockaddr(Text& text, Bytes sockaddr) {
  const std::optional<Endpoint> endpoint = ParseSockaddr(sockaddr);
  if (!endpoint) {
    text.Add("none");
    return;
  }
  const bool brackets = !IsIpv4(endpoint->gid);
  AddGid(text.Add("%s", brackets ? "[" : ""), endpoint->gid);
  text.Add("%s:%u", brackets ? "]" : "", endpoint->port);
}

void AddPath(Text& text, const Path& path) {
  text.Add("{port=%u dlid=%u sl=%u", path.port, path.dlid, path.service_level);
  if (path.is_global) {
    AddGid(text.Add(" dgid="), path.dgid);
    text.Add(" sgid_index=%u traffic_class=%u", path.sgid_index, path.traffic_class);
  }
  text.Add("}");
}

void AddFirmwarePath(Text& text, const FirmwarePath& path) {
  if (path.has_destination) text.Add(" dlid=%u", path.dlid);
  if (path.dgid != Gid{}) AddGid(text.Add(" dgid="), path.dgid);
  if (path.pkey_index) text.Add(" pkey_index=%u", *path.pkey_index);
  for (const auto& [name, value] : {std::pair("sgid_index", path.sgid_index),
                                    {"traffic_class", path.traffic_class},
                                    {"dscp", path.dscp},
                                    {"sl", path.service_level},
                                    {"eth_prio", path.priority}}) {
    if (value.value_or(0) != 0) text.Add(" %s=%u", name, *value);
  }
}

void AddInbox(Text& text, const Inbox& inbox) {
  if (inbox.name != nullptr) text.Add("{%s", inbox.name);
  if (inbox.name == nullptr) text.Add("{%#x", inbox.opcode);
  if (inbox.qp_type) AddEnum(text.Add(" qp_type="), kQpTypes, *inbox.qp_type);
  if (inbox.access != 0) AddFlags(text.Add(" access_flags="), kAccessBits, inbox.access);
  for (const FirmwarePath& path : inbox.paths) AddFirmwarePath(text, path);
  if (inbox.fault != nullptr) text.Add(": %s", inbox.fault);
  text.Add("}");
}

}  // namespace

void DescribeValue(Text& text, const Param& param, Bytes value) {
  const auto number = Load<uint64_t>(value);
  switch (param.format) {
    case Format::kDecimal:
      text.Add("%" PRId64, static_cast<int64_t>(number));
      break;
    case Format::kHex:
      text.Add("%#" PRIx64, number);
      break;
    case Format::kAccess:
      return AddFlags(text, kAccessBits, number);
    case Format::kQpType:
      return AddEnum(text, kQpTypes, number);
    case Format::kQpState:
      return AddEnum(text, kQpStates, number);
    case Format::kGid:
      return AddGid(text, Load<Gid>(value));
    case Format::kSockaddr:
      return AddSockaddr(text, value);
    case Format::kQpDest:
    case Format::kAhAttr:
      return AddPath(text, ParsePath(param, value));
    case Format::kInbox:
      return AddInbox(text, Inbox::Parse(value));
  }
}

void Describe(Text& text, const Request& request) {
  text.Add("%s(", request.command->name.c_str());
  const char* separator = "";
  ForEachShown(request, [&](const Param& param, Bytes value) {
    DescribeValue(text.Add("%s%s=", separator, param.name.c_str()), param, value);
    separator = ", ";
  });
  text.Add(")");
}

void DescribeError(Text& text, const DecodeError& error) {
  text.Add("it has %s %#x", error.reason, error.subject);
  if (error.error == EPROTONOSUPPORT || error.error == EOPNOTSUPP) {
    text.Add("; a newer rdmashim may know it");
  }
}

}  // namespace rdmashim::verbs
