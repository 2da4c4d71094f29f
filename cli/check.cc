#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>
#include <iostream>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "audit/destination.h"
#include "audit/replay.h"
#include "base/failure.h"
#include "base/json.h"
#include "broker/rdma/uverbs/uverbs.h"
#include "broker/state/configure.h"
#include "cli/device_notes.h"
#include "cli/logs.h"
#include "cli/reports.h"
#include "confine/enter.h"
#include "control/messages.h"
#include "grant/other_nodes.h"
#include "host/nodes.h"
#include "host/port.h"
#include "policy/explain.h"
#include "policy/path_settings.h"
#include "policy/types.h"
#include "policy/values.h"
#include "tenancy/gid_choice.h"

namespace rdmashim::cli {
namespace {

using policy::Key;
using policy::Policy;

// Null stands for "any".
Json Setting(const policy::KeyRow& row, const policy::Value& value) {
  using policy::Shown;
  const Shown shown = policy::TypeOf(row.key).shown;
  if (value.unbounded) return nullptr;
  if (shown == Shown::kEntries) return value.entries;
  if (shown == Shown::kWords) return policy::WordsIn(value.number, row.syntax.words);
  if (shown == Shown::kLevel)
    return Json::parse(policy::LiteralOf({.key = row.key, .value = value.number}));
  return shown == Shown::kBoolean ? Json(value.number != 0) : Json(value.number);
}

Json Settings(const Policy& policy) {
  Json settings;
  for (const policy::KeyRow& row : policy::kKeys) {
    if (policy::TypeOf(row.key).shown == policy::Shown::kNothing) continue;
    settings[policy::NameOf(row.key)] = Setting(row, policy[row.key]);
  }
  return settings;
}

// Null if the node cannot be asked, or its driver is not known.
const verbs::Vendor* VendorOf(const host::RdmaDevice& device) {
  const UniqueFd node(
      open(absl::StrCat(host::kNodeFolder, "/", device.node).c_str(), O_RDWR | O_CLOEXEC));
  return node && !confine::IsConfined() ? broker::Uverbs::FindVendor(node.get()) : nullptr;
}

// What rdma.set.gid gives on each RoCE port, or would if its file enforced.
Json Gids(const policy::Layers& layers, const grant::RdmaGrant& grant) {
  Json gids = Json::array();
  const Policy& policy =
      layers.enforced().Restricts(Key::kSetGid) ? layers.enforced() : layers.combined();
  if (!policy.Restricts(Key::kSetGid)) return gids;
  for (const auto& [device, port, chosen] :
       tenancy::ChooseGids(policy, grant.ShownDevices(), false)) {
    Json& row = gids.emplace_back(Json{{"device", device.name}, {"port", port}});
    if (!chosen.ok()) {
      row["error"] =
          absl::StrCat(chosen.status().message(), "; ", tenancy::RemedyForChoice(chosen.status()));
      continue;
    }
    std::vector<unsigned> indexes(policy::kSetGidIndexes);
    std::iota(indexes.begin(), indexes.end(), 0);
    if (const verbs::Vendor* vendor = VendorOf(device);
        vendor != nullptr && policy::KeepsHostIndexes(layers, *vendor))
      indexes = {chosen->index};
    row.update({{"gid", policy::FormatAddress(chosen->gid)},
                {"netdev", chosen->netdev},
                {"host_index", chosen->index},
                {"indexes", indexes}});
  }
  return gids;
}

void PrintGids(const Json& gids) {
  if (!gids.empty()) std::cout << "\n";
  for (const Json& row : gids) {
    const std::string port = absl::StrCat(row.value("device", ""), " port ", row.value("port", 0));
    if (row.contains("error")) {
      absl::PrintF("%-26s %s\n", port, row.value("error", ""));
      continue;
    }
    absl::PrintF("%-26s %s at GID index %s; the host has it at %d, on %s\n", port,
                 row.value("gid", ""), absl::StrJoin(row["indexes"].get<std::vector<int>>(), ", "),
                 row.value("host_index", 0), row.value("netdev", ""));
  }
}

bool HasUnknownDriver(const std::string& path) {
  const UniqueFd node(open(path.c_str(), O_RDWR | O_CLOEXEC));
  return node && !confine::IsConfined() && broker::Uverbs::FindVendor(node.get()) == nullptr;
}

Json Nodes(const grant::RdmaGrant& grant) {
  Json nodes = Json::array();
  const auto add = [&](const std::string& path, const char* state, const std::string& what) {
    nodes.push_back({{"path", path}, {"state", state}, {"what", what}});
  };
  const auto state = [](bool hidden) { return hidden ? "hidden" : "mediated"; };

  for (const host::HostNode& node : host::HostNodes()) {
    const std::filesystem::path path = node.path;
    if (path.parent_path() != host::kNodeFolder) continue;
    const auto device =
        std::ranges::find(grant.initial(), path.filename().native(), &host::RdmaDevice::node);
    if (path.filename() == "rdma_cm") {
      add(path, state(grant.HidesAll()), "connection manager");
    } else if (device == grant.initial().end()) {
      add(path, "hidden", "no policy grants it");
    } else if (HasUnknownDriver(path)) {
      add(path, "hidden", device->name + ", whose driver rdmashim does not know");
    } else {
      add(path, state(device->hidden), device->name);
    }
  }
  return nodes;
}

void AddGpuNodes(const grant::GpuGrant& gpus, Json& nodes) {
  for (const host::HostNode& found : host::HostNodes()) {
    if (found.path.starts_with(host::kNodeFolder)) continue;
    const std::optional<grant::GpuNode> node = gpus.Find(found.number);
    const bool shown = node && !node->hidden;
    const std::string what = !node        ? "no policy grants it"
                             : node->need ? absl::StrCat(policy::NameOf(node->need->key), " ",
                                                         policy::ValueOf(*node->need))
                                          : "goes with any GPU";
    nodes.push_back({{"path", found.path},
                     {"state", !shown                   ? "hidden"
                               : node->passed_through() ? "passed through"
                                                        : "mediated"},
                     {"what", what}});
  }
}

std::vector<std::string> AllNotes(const policy::Layers& layers, const grant::RdmaGrant& grant) {
  std::vector<std::string> notes = policy::Notes(layers);
  notes.insert(notes.end(), grant.warnings().begin(), grant.warnings().end());
  std::ranges::move(grant::OpenNodeWarnings(layers), std::back_inserter(notes));
  for (const grant::GrantedDevice& device : grant.initial()) {
    const verbs::Vendor* vendor = device.granted() ? VendorOf(device) : nullptr;
    if (vendor != nullptr)
      std::ranges::move(NotesOnDevice(layers, device, *vendor), std::back_inserter(notes));
  }
  const std::string log = layers.settings().audit_file();
  if (const absl::Status status = log.empty() ? absl::OkStatus() : audit::Destination::Check(log);
      !status.ok()) {
    notes.push_back(absl::StrCat("no job would start here: ", status.message()));
  }
  const auto lacks_lids = [](const policy::Layer& layer) {
    return layer.policy.Restricts(Key::kPeers) && layer.policy[Key::kPeers].numbers.empty();
  };
  if (std::ranges::none_of(layers.all(), lacks_lids)) return notes;
  for (const grant::GrantedDevice& device : grant.initial()) {
    if (device.granted() &&
        std::ranges::any_of(host::Port::AllOf(device), &host::Port::IsInfiniBand)) {
      notes.push_back(
          device.name +
          " is InfiniBand, where peers go by LID, and rdma.peers has no \"lid:\" entry");
    }
  }
  return notes;
}

std::string Show(const std::string& key, const Json& value) {
  const policy::KeyRow& row = *std::ranges::find(policy::kKeys, key, &policy::KeyRow::name);
  if (value.is_null()) return row.IsLimit() ? "no limit" : "any";
  if (row.IsLimit()) return policy::ValueOf({.key = row.key, .value = value});
  if (!value.is_array()) return value.dump();
  constexpr size_t kMostShown = 8;
  std::vector<std::string> items = value;
  if (items.size() > kMostShown) {
    items[kMostShown] = absl::StrCat("and ", items.size() - kMostShown, " more");
    items.resize(kMostShown + 1);
  }
  return items.empty() ? "none" : absl::StrJoin(items, ", ");
}

void Print(const Json& report) {
  const auto text = [](const Json& value) { return value.get<std::string>(); };
  absl::PrintF("The policy is valid. Mode %s, hash %s.\n\n", text(report["mode"]),
               text(report["policy"]));
  for (const auto& [key, value] : report["settings"].items()) {
    if (value.is_null() && key.starts_with("rdma.set.")) continue;
    absl::PrintF("%-26s %s\n", key, Show(key, value));
  }
  std::cout << (report["nodes"].empty() ? "\nThis host has no RDMA or NVIDIA device nodes.\n"
                                        : "\n");
  for (const Json& node : report["nodes"]) {
    absl::PrintF("%-26s %-15s %s\n", text(node["path"]), text(node["state"]), text(node["what"]));
  }
  PrintGids(report["gids"]);
  if (!report["notes"].empty()) std::cout << "\n";
  for (const Json& note : report["notes"]) std::cout << "note: " << text(note) << "\n";
  if (!report.contains("against")) return;
  std::cout << "\n";
  PrintReplay(report["against"]);
}

}  // namespace

int Check(const policy::PolicySources& sources, const std::vector<std::string>& against,
          Output output) {
  const absl::StatusOr<policy::PolicyFiles> files = policy::LoadPolicy(sources);
  if (!files.ok()) return Fail(files.status());
  const grant::Grant grant(files->layers, {}, host::ListGpus());
  const policy::Layers& layers = grant.layers;
  Json report = {{"version", 1},
                 {"policy", files->hash},
                 {"mode", layers.job().policy.mode()},
                 {"layers", control::ToJson(control::Summarize(layers))},
                 {"settings", Settings(layers.settings())},
                 {"nodes", Nodes(grant.rdma)},
                 {"gids", Gids(layers, grant.rdma)},
                 {"notes", AllNotes(layers, grant.rdma)}};
  AddGpuNodes(grant.gpus, report["nodes"]);
  for (const grant::OtherNode& other : grant::OtherNodes()) {
    report["nodes"].push_back(
        {{"path", other.node.path},
         {"state", layers.Refuses({.key = other.key}) ? "hidden" : "passed through"},
         {"what", policy::NameOf(other.key)}});
  }
  for (const std::string& warning : grant.gpus.warnings()) report["notes"].push_back(warning);
  if (const absl::Status driver = grant.gpus.CheckDriver(); !driver.ok()) {
    report["notes"].push_back(std::string(driver.message()));
  }

  absl::StatusOr<audit::Replayed> replayed;
  if (!against.empty()) {
    replayed = audit::ReplayLogs(layers, {against});
    if (!replayed.ok()) return Fail(replayed.status());
    report["against"] = replayed->report;
  }
  if (output == Output::kJson) {
    std::cout << Dump(report) << "\n";
  } else {
    Print(report);
  }
  int status = 0;
  for (const std::string& tenant : sources.tenants) {
    if (const absl::Status found = policy::CheckHasFile(tenant); !found.ok()) status = Fail(found);
  }
  const int of_replay = against.empty() ? 0 : StatusOfReplay(*replayed);
  return of_replay != 0 ? of_replay : status;
}

}  // namespace rdmashim::cli
