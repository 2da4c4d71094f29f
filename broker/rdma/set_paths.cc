#include "broker/rdma/set_paths.h"

#include "absl/strings/str_cat.h"
#include "broker/rdma/shown_gids.h"
#include "policy/types.h"

namespace rdmashim::broker {
namespace {

using policy::Key;
using verbs::Role;

class CommandEditor {
 public:
  CommandEditor(const NeedsContext& context, Session& session, const VerbsFile& file,
                DecodedRequest& decoded, PathEdits& edits)
      : context_(context), session_(session), file_(file), decoded_(decoded), edits_(edits) {}

  void EditPath(const verbs::Param& param, verbs::Bytes value) {
    verbs::Path path = verbs::ParsePath(param, value);
    control::PathValues asked = control::PathValues::Of(path);
    path.service_level = edits_.Map(Key::kSetServiceLevel, path.service_level);
    if (path.is_global) {
      const std::optional<uint8_t> behind = session_.AskedBehind(path.traffic_class);
      asked.traffic_class = behind.value_or(path.traffic_class);
      path.traffic_class = behind ? edits_.MapProposedClass(path.traffic_class)
                                  : edits_.Map(Key::kSetTrafficClass, path.traffic_class);
      path.sgid_index = HostIndex(path.port, path.sgid_index, path.dgid != verbs::Gid{});
    }
    verbs::StorePath(param, path, decoded_.Editable(value));
    if (param.when == verbs::kQpAv) edits_.asked = asked;
  }

  void EditInbox(const verbs::Inbox& inbox, std::span<std::byte> bytes) {
    if (inbox.fault != nullptr) return;
    if (inbox.opcode == verbs::kQueryRoceAddress) {
      const auto [port, index] = verbs::SlotOfRoceAddress(bytes);
      const auto table = GidTableFor(context_, context_.layers.enforced(), file_, port, true);
      // An index that is not shown is left, and the answer blanked.
      if (table && table->Shows(index))
        verbs::StoreRoceAddressIndex(static_cast<uint16_t>(table->chosen->index), bytes);
      edits_.hides_answer = table && !table->Shows(index);
    }
    for (size_t i = 0; i < inbox.paths.size(); ++i) {
      verbs::FirmwarePath path = inbox.paths.begin()[i];
      const control::PathValues asked = EditFirmwarePath(path);
      verbs::StoreFirmwarePath(i, path, bytes);
      if (i == 0 && path.has_destination) edits_.asked = asked;
    }
  }

 private:
  // Firmware reads the fields of the port's link layer and the GID's version of RoCE. Each is set,
  // as the port may be that of an earlier command.
  control::PathValues EditFirmwarePath(verbs::FirmwarePath& path) {
    const host::Port port(file_.device(), std::max<unsigned>(path.port, 1));
    const bool is_infiniband = port.IsInfiniBand();
    const bool by_dscp = !is_infiniband && path.dscp && path.traffic_class.value_or(0) == 0;
    const std::optional<uint8_t> level = is_infiniband ? path.service_level : path.priority;
    control::PathValues asked = {.service_level = level.value_or(0)};
    if (level) {
      const uint8_t used = edits_.Map(Key::kSetServiceLevel, *level);
      if (used != *level) (is_infiniband ? path.service_level : path.priority) = used;
    }
    if (is_infiniband && !path.grh) return asked;
    if (by_dscp || path.traffic_class) {
      asked.traffic_class = static_cast<uint8_t>(by_dscp ? *path.dscp << 2 : *path.traffic_class);
      const uint8_t used = edits_.Map(Key::kSetTrafficClass, *asked.traffic_class, by_dscp);
      if (context_.layers.enforced().Restricts(Key::kSetTrafficClass)) {
        if (path.traffic_class) path.traffic_class = used;
        if (path.dscp && !is_infiniband) path.dscp = used >> 2;
      }
    }
    asked.gid_index = path.sgid_index;
    if (path.sgid_index) path.sgid_index = HostIndexOnEachPort(*path.sgid_index, path.NamesPeer());
    return asked;
  }

  uint8_t HostIndexOnEachPort(uint8_t asked, bool names_peer) {
    if (!context_.layers.combined().Restricts(Key::kSetGid)) return asked;
    std::set<uint8_t> indexes;
    for (const host::Port& port : host::Port::AllOf(file_.device()))
      indexes.insert(HostIndex(port.number(), asked, names_peer));
    if (indexes.size() > 1) {
      edits_.needs.Add(policy::Violation{
          EINVAL,
          "a DEVX command need not name its port, and rdma.set.gid has another index on each of "
          "this device's; set rdma.devx to false"});
    }
    return indexes.empty() ? asked : *indexes.begin();
  }

  uint8_t HostIndex(unsigned port, uint8_t asked, bool names_peer) {
    const policy::Layers& layers = context_.layers;
    const auto index_in = [asked](const std::optional<GidTable>& table) {
      return static_cast<uint8_t>(table && table->Takes(asked) ? table->chosen->index : asked);
    };
    const std::optional<GidTable> table = GidTableFor(context_, layers.enforced(), file_, port);
    // A DC QP is made ready with index 0 and no peer, and sends by each work request's own index.
    if (table && !table->Takes(asked) && (names_peer || !table->keeps_host_indexes)) {
      edits_.Fail(ENODATA, names_peer
                               ? std::optional(FaultOfIndex(*table, file_.device(), port, asked))
                               : std::nullopt);
    }
    const bool is_as_wanted =
        layers.combined()[Key::kSetGid].entries == layers.enforced()[Key::kSetGid].entries;
    const uint8_t used = index_in(table);
    edits_.Note(
        Key::kSetGid, asked, used,
        is_as_wanted ? used : index_in(GidTableFor(context_, layers.combined(), file_, port)));
    return used;
  }

  const NeedsContext& context_;
  Session& session_;
  const VerbsFile& file_;
  DecodedRequest& decoded_;
  PathEdits& edits_;
};

// An older library's payload ends before the service level, which the driver then takes for 0.
void SetLevelOfNewQp(const verbs::Param& param, DecodedRequest& decoded, PathEdits& edits) {
  const auto asked = verbs::Load<uint8_t>(decoded.request.Read(param).value_or(verbs::Bytes()));
  const uint8_t used = edits.Map(Key::kSetServiceLevel, asked);
  if (used == asked) return;
  decoded.Lengthen(param.attr, verbs::AlignPayload(param.offset + param.size));
  const std::span<std::byte> place =
      decoded.error ? std::span<std::byte>()
                    : decoded.Editable(decoded.request.Read(param).value_or(verbs::Bytes()));
  if (place.empty()) edits.Fail(EINVAL, std::nullopt);  // as the driver does without a payload
  verbs::Store(place, used);
}

}  // namespace

void PathEdits::Note(Key key, uint8_t asked, uint8_t used, uint8_t wanted) {
  if (used != asked) edits_.push_back({key, asked, used, true});
  if (wanted != used) edits_.push_back({key, asked, wanted, false});
}

uint8_t PathEdits::Map(Key key, uint8_t asked, bool lacks_ecn) {
  const auto map = lacks_ecn ? policy::MappedWithoutEcn : policy::Mapped;
  const uint8_t used = map(context_.layers.enforced()[key], asked);
  Note(key, asked, used, map(context_.layers.combined()[key], asked));
  return used;
}

uint8_t PathEdits::MapProposedClass(uint8_t proposed) {
  const policy::Value& map = context_.layers.enforced()[Key::kSetTrafficClass];
  return !map.unbounded && policy::Gives(map, proposed) ? proposed
                                                        : Map(Key::kSetTrafficClass, proposed);
}

void PathEdits::Fail(int error, std::optional<control::Fault> why) {
  needs.Fail(-error);
  if (!fault) fault = std::move(why);
}

void SetPaths(const NeedsContext& context, const Call& call, const VerbsFile* file,
              DecodedRequest& decoded, PathEdits& edits) {
  const verbs::Request& request = decoded.request;
  if (const verbs::Param* level = request.FindParam(Role::kServiceLevel))
    return SetLevelOfNewQp(*level, decoded, edits);
  if (file == nullptr || request.command->executor != verbs::Executor::kBroker) return;
  CommandEditor editor(context, *call.session, *file, decoded, edits);
  request.ForEach(Role::kPath, [&](const verbs::Param& param, verbs::Bytes value) {
    editor.EditPath(param, value);
  });
  if (const std::optional<verbs::Inbox> inbox = verbs::Inbox::Of(request))
    editor.EditInbox(*inbox, decoded.Editable(request.Read(Role::kInbox).value_or(verbs::Bytes())));
}

void EditLog::Record(const Call& call, const char* command, const std::string& device,
                     const PathEdits& edits) const {
  // A program can ask for every value.
  constexpr size_t kMostRecorded = 256;
  auto& traced = call.mailbox().edits;
  for (size_t i = 0; const PathEdits::Edit& edit : edits.list()) {
    if (i < traced.size()) {
      const auto* const setting = std::ranges::find(policy::kPathSettings, edit.key);
      traced[i++] = {static_cast<uint8_t>(setting - policy::kPathSettings.begin()), edit.asked,
                     edit.used, edit.is_applied};
    }
    {
      const MutexLock lock(mutex_);
      if (recorded_.size() == kMostRecorded || !recorded_.insert({edit, device}).second) continue;
    }
    const Owner& owner = *call.session->owner();
    Json fields = {{"command", command},
                   {"key", policy::NameOf(edit.key)},
                   {"asked", edit.asked},
                   {"used", edit.is_applied ? edit.used : edit.asked}};
    if (!device.empty()) fields["device"] = device;
    if (!edit.is_applied) fields["would_use"] = edit.used;
    owner.auditor->RecordOther("set", owner.identity, fields);
    const auto decides = std::ranges::find_if(
        layers_.all(), [&](const policy::Layer& one) { return one.policy.Restricts(edit.key); });
    if (edit.is_applied || decides->policy.observe() || layers_.observes()) continue;
    call.LeaveMessage(absl::StrCat("would change ", command, ": ", policy::NameOf(edit.key),
                                   edit.key == Key::kSetGid ? " puts the host's index " : " puts ",
                                   edit.used, " in place of ", edit.asked, " (", decides->path,
                                   ")"));
  }
}

}  // namespace rdmashim::broker
