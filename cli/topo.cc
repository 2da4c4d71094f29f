// `rdmashim topo`.
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/failure.h"
#include "base/json.h"
#include "base/printable.h"
#include "cli/reports.h"
#include "confine/enter.h"
#include "control/launch.h"
#include "host/pci.h"

namespace rdmashim::cli {
namespace {

using host::Distance;

struct Leaf {
  std::string name;
  std::string function;  // empty for a software device
  std::string detail;
};

struct Topology {
  std::vector<Leaf> gpus;
  std::vector<Leaf> nics;
  std::vector<std::string> warnings;
};

// This command is static, so inside a sandbox it applies that sandbox's view itself.
std::vector<std::byte> EnclosingView() {
  std::vector<std::byte> bytes(sizeof(sysfs::View));
  const UniqueFd file = confine::IsConfined() ? control::FetchView() : UniqueFd();
  if (!file) return bytes;
  bytes.resize(static_cast<size_t>(lseek(file.get(), 0, SEEK_END)));
  std::ignore = pread(file.get(), bytes.data(), bytes.size(), 0);
  return bytes;
}

Topology Survey(const policy::Layers& layers, const LaunchOptions& options,
                const std::string& root) {
  const grant::Grant grant(layers, options.narrowing, host::ScanGpus(root), root);
  const grant::GpuGrant& gpus = grant.gpus;
  const sysfs::BuiltView view(grant.Selection());
  const std::vector<std::byte> enclosing = EnclosingView();
  const auto hidden = [&](const std::string& path) {
    return view.get().Hides(path) || reinterpret_cast<const sysfs::View*>(enclosing.data())
                                         ->Hides(path, control::ShowsNewFolder);
  };

  Topology topology;
  for (const auto* list : {&grant.rdma.warnings(), &gpus.warnings(), &view.warnings()}) {
    topology.warnings.insert(topology.warnings.end(), list->begin(), list->end());
  }
  for (const grant::GrantedGpu& gpu : gpus.gpus()) {
    if (gpu.hidden || hidden(gpu.function)) continue;
    topology.gpus.push_back({absl::StrCat("GPU", gpu.index), gpu.function,
                             absl::StrCat(gpu.model, gpu.uuid.empty() ? "" : " ", gpu.uuid)});
  }
  for (const std::string& name : ListFolder(root + "/class/infiniband")) {
    const std::string link = absl::StrCat(root, "/class/infiniband/", name);
    const std::string folder = Canonical(link);
    if (hidden(link) || hidden(folder)) continue;
    if (folder.empty()) {
      topology.warnings.push_back(link + " leads nowhere, and is left out");
      continue;
    }
    topology.nics.push_back(
        {name, host::PciFunctionOf(folder), ReadAttribute(folder + "/ports/1/link_layer")});
  }
  return topology;
}

std::optional<Distance> Between(const Leaf& gpu, const Leaf& nic) {
  if (gpu.function.empty() || nic.function.empty()) return std::nullopt;
  return host::DistanceBetween(gpu.function, nic.function);
}

// By default NCCL uses GPUDirect RDMA only through switches.
void WarnOfFarGpus(Topology& topology) {
  for (const Leaf& gpu : topology.gpus) {
    std::optional<Distance> nearest;
    for (const Leaf& nic : topology.nics) {
      const std::optional<Distance> distance = Between(gpu, nic);
      if (distance && (!nearest || distance < nearest)) nearest = distance;
    }
    if (gpu.function.empty() || (nearest && nearest <= Distance::kPxb)) continue;
    topology.warnings.push_back(absl::StrCat(
        gpu.name, " has no granted NIC nearby (",
        nearest ? absl::StrCat("the nearest is ", InfoOf(*nearest).name) : "none is on PCI",
        "), so GPUDirect RDMA will be slow or off; grant a NIC on its PCIe switch"));
  }
}

struct Branch {
  std::string label;
  std::map<std::string, Branch> children;
};

void AddLeaf(Branch& top, const Leaf& leaf) {
  const std::string label =
      Printable(leaf.name + (leaf.detail.empty() ? "" : " (" + leaf.detail + ")"));
  if (leaf.function.empty()) {
    top.children["Not on PCI"].children[label];
    return;
  }
  const int node = host::NumaNodeOf(leaf.function);
  Branch* at = &top.children[node < 0 ? "NUMA node unknown" : absl::StrCat("NUMA node ", node)];
  at = &at->children[BaseName(host::HostBridgeOf(leaf.function))];
  for (const std::string& step : host::PciChain(leaf.function)) {
    at = &at->children[BaseName(step)];
  }
  absl::StrAppend(&at->label, "  ", label);
}

// NOLINTNEXTLINE(misc-no-recursion): no deeper than the PCI tree
void Draw(const Branch& branch, const std::string& indent) {
  size_t left = branch.children.size();
  for (const auto& [name, child] : branch.children) {
    const bool last = --left == 0;
    std::cout << indent << (last ? "└─ " : "├─ ") << name << child.label << "\n";
    Draw(child, indent + (last ? "   " : "│  "));
  }
}

void PrintDistances(const Topology& topology) {
  const auto row = [&](const std::string& head, const auto& cell) {
    std::string line = absl::StrFormat("%-6s", head);
    for (const Leaf& nic : topology.nics) {
      absl::StrAppendFormat(&line, " %-*s", std::max(5, static_cast<int>(nic.name.size()) + 1),
                            cell(nic));
    }
    std::cout << line.erase(line.find_last_not_of(' ') + 1) << "\n";
  };
  std::cout << "\n";
  row("", [](const Leaf& nic) { return Printable(nic.name); });
  for (const Leaf& gpu : topology.gpus) {
    row(gpu.name, [&](const Leaf& nic) {
      const std::optional<Distance> distance = Between(gpu, nic);
      return distance ? InfoOf(*distance).name : "-";
    });
  }
  std::cout << "\n";
  for (const auto& [name, meaning] : host::kDistances) absl::PrintF("%-5s %s\n", name, meaning);
}

void Print(const Topology& topology) {
  Branch top;
  for (const Leaf& gpu : topology.gpus) AddLeaf(top, gpu);
  for (const Leaf& nic : topology.nics) AddLeaf(top, nic);
  if (top.children.empty()) std::cout << "No GPU or RDMA device is granted here.\n";
  for (const auto& [name, child] : top.children) {
    std::cout << name << "\n";
    Draw(child, "");
  }
  if (!topology.gpus.empty() && !topology.nics.empty()) PrintDistances(topology);
  if (!topology.warnings.empty()) std::cout << "\n";
  for (const std::string& warning : topology.warnings) {
    std::cout << "warning: " << Printable(warning) << "\n";
  }
}

Json ToJson(const Topology& topology) {
  const auto describe = [](const Leaf& leaf) {
    Json json = {{"name", leaf.name}, {"pci_path", Json::array()}, {"numa_node", nullptr}};
    for (const std::string& step : host::PciChain(leaf.function)) {
      json["pci_path"].push_back(BaseName(step));
    }
    const int node = leaf.function.empty() ? -1 : host::NumaNodeOf(leaf.function);
    if (node >= 0) json["numa_node"] = node;
    return json;
  };
  Json report = {{"version", 1},
                 {"gpus", Json::array()},
                 {"nics", Json::array()},
                 {"warnings", topology.warnings}};
  for (const Leaf& nic : topology.nics) report["nics"].push_back(describe(nic));
  for (const Leaf& gpu : topology.gpus) {
    Json json = describe(gpu);
    json["distances"] = Json::object();
    for (const Leaf& nic : topology.nics) {
      const std::optional<Distance> distance = Between(gpu, nic);
      json["distances"][nic.name] = distance ? Json(InfoOf(*distance).name) : Json();
    }
    report["gpus"].push_back(json);
  }
  return report;
}

}  // namespace

int Topo(const LaunchOptions& options, const std::string& capture, Output output) {
  // A capture is mostly unpacked as a folder that holds "sys" and "proc".
  std::string root = capture.empty() ? "/sys" : Canonical(capture + "/sys");
  if (root.empty()) root = Canonical(capture);
  std::error_code error;
  if (!root.ends_with("/sys") || !std::filesystem::is_directory(root + "/devices", error)) {
    return Fail(absl::StrCat(capture.empty() ? root : capture,
                             " is no readable copy of /sys; name a folder that holds sys/devices"));
  }
  const absl::StatusOr<policy::PolicyFiles> file = policy::LoadPolicy({options.policy});
  if (!file.ok()) return Fail(file.status());
  Topology topology = Survey(file->layers, options, root);
  WarnOfFarGpus(topology);
  if (output == Output::kJson) {
    std::cout << Dump(ToJson(topology)) << "\n";
  } else {
    Print(topology);
  }
  return 0;
}

}  // namespace rdmashim::cli
