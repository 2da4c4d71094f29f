#include "broker/rdma/shown_gids.h"

#include <fcntl.h>

#include "absl/strings/str_cat.h"
#include "base/may_block.h"
#include "policy/values.h"
#include "protocol/call.h"
#include "verbs/layout.h"

namespace rdmashim::broker {
namespace {

using tenancy::ChosenGid;

std::optional<GidTable> FindTable(const NeedsContext& context, const policy::Policy& policy,
                                  const host::RdmaDevice& device, unsigned port,
                                  absl::FunctionRef<bool(const ChosenGid&)> is_current,
                                  bool only_looks) {
  if (!policy.Restricts(policy::Key::kSetGid)) return std::nullopt;
  const auto may_use = [&](const verbs::Gid& gid) { return MayUseGid(context, gid); };
  return context.gid_tables->Of(device, port,
                                {context.layers,
                                 {policy[policy::Key::kSetGid], may_use, context.has_own_sources},
                                 is_current,
                                 only_looks});
}

verbs::Gid GidOf(const ib_uverbs_gid_entry& entry) {
  return verbs::Load<verbs::Gid>(verbs::BytesOf(entry.gid));
}

bool ReadEntry(const VerbsFile& file, unsigned port, const ChosenGid& chosen,
               ib_uverbs_gid_entry& entry) {
  return file.uverbs().QueryGid(port, chosen.index, entry) == 0 && GidOf(entry) == chosen.gid &&
         entry.gid_type == IB_UVERBS_GID_TYPE_ROCE_V2;
}

std::vector<ib_uverbs_gid_entry> ShownEntries(const NeedsContext& context, const VerbsFile& file,
                                              std::span<const ib_uverbs_gid_entry> entries) {
  std::vector<ib_uverbs_gid_entry> shown;
  std::map<unsigned, std::optional<GidTable>> tables;
  for (ib_uverbs_gid_entry entry : entries) {
    const auto [found, is_new] = tables.try_emplace(entry.port_num);
    std::optional<GidTable>& table = found->second;
    if (is_new) table = GidTableFor(context, context.layers.enforced(), file, entry.port_num);
    if (!table && MayUseGid(context, GidOf(entry))) shown.push_back(entry);
    if (!table || !table->chosen.ok() || entry.gid_index != table->chosen->index ||
        GidOf(entry) != table->chosen->gid)
      continue;
    if (table->keeps_host_indexes) shown.push_back(entry);
    for (entry.gid_index = 0; !table->keeps_host_indexes && table->Shows(entry.gid_index);
         ++entry.gid_index)
      shown.push_back(entry);
  }
  return shown;
}

// query_port would tell it too, but takes a firmware command.
uint32_t LengthOfTable(const VerbsFile& file, unsigned port) {
  uint32_t length = 0;
  for (uint32_t step = 1U << 15; step != 0; step /= 2) {
    ib_uverbs_gid_entry entry{};
    if (file.uverbs().QueryGid(port, length + step - 1, entry) != -EINVAL) length += step;
  }
  return length;
}

}  // namespace

bool MayUseGid(const NeedsContext& context, const verbs::Gid& gid) {
  return context.layers.enforced().Allows({.key = policy::Key::kSources, .address = gid}) &&
         !(context.has_own_sources && context.peers->IsForeign(gid));
}

std::optional<GidTable> GidTableFor(const NeedsContext& context, const policy::Policy& policy,
                                    const VerbsFile& file, unsigned port, bool only_looks) {
  const auto is_current = [&](const ChosenGid& chosen) {
    ib_uverbs_gid_entry entry{};
    return ReadEntry(file, port, chosen, entry);
  };
  return FindTable(context, policy, file.device(), port, is_current, only_looks);
}

std::optional<GidTable> GidTableIn(const NeedsContext& context, const host::RdmaDevice& device,
                                   unsigned port_number, bool only_looks) {
  const auto is_current = [&](const ChosenGid& chosen) {
    const host::Port port(device, port_number);
    return port.GidAt(chosen.index) == chosen.gid && !port.IsRoceV1(chosen.index);
  };
  return FindTable(context, context.layers.enforced(), device, port_number, is_current, only_looks);
}

std::optional<GidTable> KnownGidTable(const NeedsContext& context, const host::RdmaDevice& device,
                                      unsigned port) {
  const auto unchecked = [](const ChosenGid& /*chosen*/) { return true; };
  return FindTable(context, context.layers.enforced(), device, port, unchecked, true);
}

std::string RemedyForIndex(const GidTable& table) {
  if (!table.chosen.ok()) return tenancy::RemedyForChoice(table.chosen.status());
  return absl::StrCat("choose GID index ",
                      table.keeps_host_indexes ? absl::StrCat(table.chosen->index) : "0, 1, 2 or 3",
                      " (", policy::FormatAddress(table.chosen->gid),
                      "), as rdma.set.gid leaves no other");
}

control::Fault FaultOfIndex(const GidTable& table, const host::RdmaDevice& device, unsigned port,
                            unsigned index) {
  return {control::Cause::kNoSuchGid,
          table.chosen.ok() ? absl::StrCat("GID index ", index, " of port ", port, " of ",
                                           device.name, " is empty")
                            : std::string(table.chosen.status().message()),
          RemedyForIndex(table)};
}

Result AnswerGidEntry(const NeedsContext& context, const VerbsFile& file,
                      const verbs::Request& request, Result result, std::span<std::byte> outputs,
                      uint32_t& written) {
  constexpr uint16_t kEntry = UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY;
  const std::span<std::byte> answer = verbs::OutputOf(request, outputs, kEntry);
  if ((result != 0 && result != -ENODATA) || answer.empty()) return result;
  const auto [port, index] = verbs::SlotOfGidQuery(request);
  // A scan of the table must not pay twice for each slot that stays empty.
  if (result != 0 && index >= policy::kSetGidIndexes) return result;
  const std::optional<GidTable> table =
      GidTableFor(context, context.layers.enforced(), file, port, true);
  if (!table)
    return result == 0 && MayUseGid(context, verbs::Load<verbs::Gid>(answer)) ? 0 : -ENODATA;
  ib_uverbs_gid_entry entry{};
  if (!table->Shows(index) || !ReadEntry(file, port, *table->chosen, entry)) return -ENODATA;
  entry.gid_index = index;
  verbs::Store(answer, entry);
  written = 1U << request.FindAttribute(kEntry)->place;
  return 0;
}

Result AnswerGidTable(const NeedsContext& context, const VerbsFile& file,
                      const verbs::Request& request, std::span<std::byte> outputs) {
  const std::span<std::byte> entries =
      verbs::OutputOf(request, outputs, UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES);
  const std::span<std::byte> count =
      verbs::OutputOf(request, outputs, UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES);
  const verbs::Attribute* size = request.FindAttribute(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE);
  const uint64_t stride = size == nullptr ? 0 : verbs::Load<uint64_t>(size->bytes());
  const uint64_t room = stride == 0 ? 0 : entries.size() / stride;

  std::vector<ib_uverbs_gid_entry> all;
  for (uint64_t i = 0; i < std::min(verbs::Load<uint64_t>(count), room); ++i)
    all.push_back(verbs::Load<ib_uverbs_gid_entry>(entries.subspan(i * stride, stride)));
  const std::vector<ib_uverbs_gid_entry> shown = ShownEntries(context, file, all);
  std::ranges::fill(entries, std::byte{0});
  if (shown.size() > room) return -EINVAL;  // as the kernel answers
  for (size_t i = 0; i < shown.size(); ++i)
    verbs::Store(entries.subspan(i * stride, stride), shown[i]);
  verbs::Store(count, uint64_t{shown.size()});
  return 0;
}

void GiveGids(const NeedsContext& context, const Call& call, const VerbsFile& file, unsigned port) {
  if (context.layers.settings().audit_all()) return;
  // It comes first, so that no change can fall between the two.
  const UniqueFd events = file.port_events().NewFile();
  if (!events || fcntl(events.get(), F_SETSIG, protocol::PortGids::kTag) != 0 ||
      fcntl(events.get(), F_SETFL, O_NONBLOCK) != 0)
    return;
  std::optional<std::vector<ib_uverbs_gid_entry>> all = file.uverbs().QueryGids();
  if (!all) return;
  std::erase_if(*all, [port](const ib_uverbs_gid_entry& one) { return one.port_num != port; });
  // Only on RoCE does the kernel pass a change of a GID on to the event files.
  if (std::ranges::count(*all, IB_UVERBS_GID_TYPE_IB, &ib_uverbs_gid_entry::gid_type) != 0) return;
  const std::vector<ib_uverbs_gid_entry> shown = ShownEntries(context, file, *all);
  protocol::PortGids& gids = call.mailbox().gids;
  if (shown.size() > gids.entries.size()) return;
  gids.length = LengthOfTable(file, port);
  gids.count = static_cast<uint32_t>(shown.size());
  std::ranges::copy(shown, gids.entries.begin());
  const Result theirs = call.listener->AddFd(call.notification.id, events.get(), true);
  if (theirs >= 0) gids.events = static_cast<int32_t>(theirs);
}

Result LookUpGid(const NeedsContext& context, uint64_t operand) {
  if (!context.layers.enforced().Restricts(policy::Key::kSetGid)) return -ENOENT;
  const MayBlock reading_ports;
  const auto slot = protocol::GidSlot::Unpack(operand);
  std::optional<GidTable> table;
  const auto is_among = [&](const std::vector<grant::GrantedDevice>& devices) {
    const auto found = std::ranges::find_if(devices, [&](const grant::GrantedDevice& one) {
      return protocol::GidSlot::HashOf(one.name) == slot.device && host::IsUnchanged(one);
    });
    if (found != devices.end()) table = GidTableIn(context, *found, slot.port);
    return found != devices.end();
  };
  // Listing the devices afresh takes long.
  if (!is_among(context.grant.initial())) is_among(context.grant.Present());
  if (!table) return -ENOENT;
  return table->Shows(slot.index) ? Result{table->chosen->index} : -ENODATA;
}

}  // namespace rdmashim::broker
