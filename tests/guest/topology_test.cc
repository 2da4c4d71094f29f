// The view of large hosts. Their trees are mounted over /sys, and read through the real shim.
#include <gmock/gmock.h>
#include <sched.h>
#include <sys/mount.h>

#include <filesystem>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "tests/guest/fixture.h"
#include "tests/support/sysfs_tree.h"

namespace rdmashim::test {
namespace {

namespace fs = std::filesystem;
using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

std::string RealPath(const std::string& path) {
  std::array<char, PATH_MAX> buffer{};
  return realpath(path.c_str(), buffer.data()) == nullptr ? "" : buffer.data();
}

// As NCCL walks: by the bus's link and out of it again, and then upward while the subsystem is PCI.
std::vector<std::string> Ancestry(const std::string& address) {
  std::vector<std::string> chain;
  const std::string bus = address.substr(0, address.rfind(':'));
  for (std::string at = RealPath(absl::StrCat("/sys/class/pci_bus/", bus, "/../../", address));
       RealPath(at + "/subsystem").ends_with("/pci"); at = ParentOf(at)) {
    chain.push_back(BaseName(at));
  }
  return chain;
}

// The hops from each to where they meet, and their NUMA nodes.
std::string Distance(const std::vector<std::string>& gpu, const std::vector<std::string>& nic) {
  if (gpu.empty() || nic.empty()) return "lost";
  const auto [ours, theirs] = std::mismatch(gpu.rbegin(), gpu.rend(), nic.rbegin(), nic.rend());
  const auto numa = [](const std::string& address) {
    return ReadAttribute("/sys/bus/pci/devices/" + address + "/numa_node");
  };
  return absl::StrCat(gpu.rend() - ours, "+", nic.rend() - theirs, " ", numa(gpu[0]), "/",
                      numa(nic[0]));
}

constexpr const char* kHeading = "The survey:\n";

// Prints a line for each fact. Where there is no GPU, every other function stands for one.
void Survey() {
  std::cout << kHeading;
  const bool has_driver = fs::exists("/proc/driver/nvidia/gpus");
  const std::vector<std::string> gpus =
      ListFolder(has_driver ? "/proc/driver/nvidia/gpus" : "/sys/bus/pci/devices");
  std::map<std::string, std::vector<std::string>> nics;
  for (const std::string& name : ListFolder("/sys/class/infiniband")) {
    std::string address = BaseName(RealPath("/sys/class/infiniband/" + name + "/device"));
    std::cout << "nic " << name << "\n";
    if (!address.empty()) nics[name] = Ancestry(address.replace(address.size() - 4, 4, "00.0"));
    // A hint file's NIC may have no such sibling.
    if (nics[name].empty() && !address.empty()) {
      nics[name] = Ancestry(BaseName(RealPath("/sys/class/infiniband/" + name + "/device")));
    }
  }
  for (const std::string& gpu : gpus) {
    const std::vector<std::string> chain = Ancestry(gpu);
    for (const auto& [name, nic] : nics) {
      std::cout << "distance " << gpu << " " << name << " " << Distance(chain, nic) << "\n";
    }
  }
  for (const char* top : {"/sys/class", "/sys/bus", "/sys/dev", "/sys/devices"}) {
    std::error_code absent;
    for (fs::recursive_directory_iterator it(top, absent), end; it != end; ++it) {
      const std::string path = it->path();
      if (path == "/sys/devices/system") it.disable_recursion_pending();
      if (it->is_symlink()) {
        std::cout << (fs::exists(path, absent) ? "link " : "dangles ") << path << " "
                  << fs::read_symlink(path).native() << "\n";
      } else if (path.ends_with("guid") || path.ends_with("address") || path.ends_with("ibdev")) {
        std::cout << "file " << path << " " << ReadAttribute(path) << "\n";
      }
    }
  }
}

using Lines = std::set<std::string>;

Lines FactsOf(const Outcome& outcome) {
  return absl::StrSplit(
      outcome.out.substr(std::min(outcome.out.find(kHeading), outcome.out.size())), '\n');
}

class Topology : public GuestTest {
 protected:
  static std::string Captured(const std::string& name) {
    const char* folder = getenv("RDMASHIM_TEST_TOPOLOGIES");
    EXPECT_NE(folder, nullptr) << "see docs/testing.md";
    return absl::StrCat(absl::NullSafeStringView(folder), "/", name);
  }

  // Checks that every fact in the view is the host's own, and returns the view's.
  Lines Compare(const Scratch& top, const std::string& policy) {
    Launch launch = {.before_exec = [&] {
      if (unshare(CLONE_NEWNS) != 0 || mount("", "/", "", MS_REC | MS_PRIVATE, "") != 0 ||
          mount((top.path() + "/sys").c_str(), "/sys", "", MS_BIND, "") != 0 ||
          mount((top.path() + "/proc/driver").c_str(), "/proc/driver", "", MS_BIND, "") != 0) {
        _exit(1);
      }
    }};
    launch.mode = Mode::kNative;
    host_ = FactsOf(Inside(launch, Survey));
    launch.mode = Mode::kPreload;
    launch.policy = policy;
    const Outcome confined = Inside(launch, Survey);
    Lines view = FactsOf(confined);
    std::vector<std::string> invented;
    std::ranges::set_difference(view, host_, std::back_inserter(invented));
    EXPECT_THAT(invented, IsEmpty());
    EXPECT_THAT(confined.Messages(), IsEmpty());
    // One capture lists a function whose folder it lacks.
    EXPECT_LE(With(view, " lost").size(), With(view, "distance ").size() / 10);
    return view;
  }

  static std::vector<std::string> With(const Lines& lines, const std::string& text) {
    std::vector<std::string> found;
    std::ranges::copy_if(lines, std::back_inserter(found),
                         [&](const std::string& line) { return absl::StrContains(line, text); });
    return found;
  }

  void ExpectHidden(const Lines& view, const std::vector<std::string>& words) const {
    for (const std::string& word : words) {
      EXPECT_THAT(With(host_, word), Not(IsEmpty())) << word;
      EXPECT_THAT(With(view, word), IsEmpty());
    }
  }

  static void Unpack(const std::string& archive, const Scratch& top) {
    Shell("tar -xf '" + Captured(archive) + "' -C " + top.path() +
          " --strip-components=1 --exclude='*/devices/system' --exclude='*/msi_irqs'");
    SysfsTree(top.path()).CompleteCapture();
  }

 private:
  Lines host_;
};
INSTANTIATE_TEST_SUITE_P(, Topology, testing::Values(User::kRoot), UserName);
// On captures of real hosts, which are not part of the project.
using CapturedTopology = Topology;
INSTANTIATE_TEST_SUITE_P(, CapturedTopology, testing::Values(User::kRoot), UserName);

TEST_P(Topology, EightGpusAndNicsKeepTheirDistances) {
  const Scratch top;
  if (IsOuter()) SysfsTree(top.path()).AddTrainingHost();
  // mlx5_9 is a VF at 01.3, whose 00.0 sibling carries a device that is not granted.
  const Lines view =
      Compare(top, "rdma.devices = ['mlx5_1', 'mlx5_6', 'mlx5_9']\ngpu.devices = [0, 1, 6]");
  EXPECT_THAT(With(view, "nic "), testing::ElementsAre("nic mlx5_1", "nic mlx5_6", "nic mlx5_9"));
  EXPECT_EQ(With(view, "distance ").size(), 9);
  EXPECT_THAT(view, Contains("distance 0000:05:00.0 mlx5_9 2+2 0/0"));
  EXPECT_THAT(With(view, "dangles"), IsEmpty());
  EXPECT_THAT(With(view, "nvidia-nvswitch/"), testing::SizeIs(2));
  for (const int hidden : {0, 2, 3, 4, 5, 7, 8}) {
    ExpectHidden(view, {absl::StrCat("mlx5_", hidden), SysfsTree::GuidOf(hidden),
                        absl::StrCat("uverbs", hidden), absl::StrCat("/ib", hidden)});
  }
  ExpectHidden(view, {"virtfn0", "hwmon2", "0000:45:00.0"});
}

TEST_P(Topology, WithNoGpuThereIsNoNvSwitch) {
  const Scratch top;
  if (IsOuter()) SysfsTree(top.path()).AddTrainingHost();
  const Lines view = Compare(top, "gpu.devices = []");
  EXPECT_EQ(With(view, "nic ").size(), 10);
  ExpectHidden(view, {"nvidia-nvswitch/", "drivers/nvidia/"});
}

TEST_P(Topology, ADeviceWithoutANodeGoesAndAnEthernetInterfaceStays) {
  const Scratch top;
  if (IsOuter()) SysfsTree(top.path()).AddIrregularHost();
  const Lines view = Compare(top, "rdma.devices = 'mlx5_0'");
  EXPECT_THAT(With(view, "nic "), testing::ElementsAre("nic mlx5_0"));
  ExpectHidden(view, {"infiniband/scif0", "mlx5_1", "net/ib1"});
  EXPECT_THAT(With(view, "/sys/class/net/eth0 "), testing::SizeIs(1));
  EXPECT_THAT(With(view, "/sys/bus/pci/devices/0000:82:00.0 "), testing::SizeIs(1));
  ExpectHidden(Compare(top, "rdma.devices = []"),
               {"mlx5_0", "0000:09:00.0", SysfsTree::GuidOf(0), "net/ib0"});
}

TEST_P(Topology, DeepBridgesAndLongDomainsKeepTheirDistances) {
  const Scratch top;
  if (IsOuter()) SysfsTree(top.path()).AddIrregularHost();
  const Lines view = Compare(top, "rdma.devices = ['mlx5_0', 'mlx5_3']");
  EXPECT_THAT(With(view, "distance "),
              testing::ElementsAre("distance 0000:0a:00.0 mlx5_0 2+2 0/0",
                                   "distance 0000:0a:00.0 mlx5_3 10+3 0/1"));
  EXPECT_THAT(With(view, "dangles"), IsEmpty());
  ExpectHidden(view, {"mlx5_2", "10000:01:00.0", SysfsTree::GuidOf(2)});
}

TEST_P(Topology, ACloudHostWithADomainForEachFunctionKeepsItsGrantedOnes) {
  const Scratch top;
  if (IsOuter()) SysfsTree(top.path()).AddCloudHost();
  const Lines view = Compare(top, "rdma.devices = 'mlx5_1'\ngpu.devices = [1, 3]");
  EXPECT_THAT(With(view, "distance "),
              testing::ElementsAre("distance 0002:00:00.0 mlx5_1 1+1 0/0",
                                   "distance 0004:00:00.0 mlx5_1 1+1 1/0"));
  EXPECT_THAT(With(view, "dangles"), IsEmpty());
  ExpectHidden(view, {"mlx5_0", SysfsTree::GuidOf(0), "0101:00:00.0"});
  // With no NVSwitch, NCCL must still find a hidden GPU that may be a granted one's NVLink peer.
  EXPECT_THAT(With(view, "/sys/bus/pci/devices/0001:00:00.0 "), testing::SizeIs(1));
}

TEST_P(CapturedTopology, Mlx4Host) {
  const Scratch top;
  if (IsOuter()) Unpack("hwloc/32em64t-2n8c+dax+nvme+mic+dimms.tar.bz2", top);
  const Lines view = Compare(top, "rdma.devices = 'mlx4_0'");
  EXPECT_THAT(view, Contains(testing::StartsWith("distance 0000:02:00.0 mlx4_0 ")));
  ExpectHidden(view, {"infiniband/scif0"});
  const Lines none = Compare(top, "rdma.devices = []");
  ExpectHidden(none, {"mlx4_0", "0000:82:00.0", "0002:c903", "net/ib0"});
  EXPECT_THAT(With(none, "/sys/class/net/eth0 "), testing::SizeIs(1));
}

TEST_P(CapturedTopology, DeepBridgesAndLongDomains) {
  for (const std::string archive : {"32intel64-2p8co2t+8ve", "2pa-pcidomain32bits"}) {
    const Scratch top;
    if (IsOuter()) {
      Unpack("hwloc/" + archive + ".tar.bz2", top);
      // Neither has RDMA folders, so the ConnectX functions get some, or those of the long domain.
      SysfsTree tree(top.path());
      for (const std::string& address : ListFolder(tree.sys() + "/bus/pci/devices")) {
        const std::string function = Canonical(tree.sys() + "/bus/pci/devices/" + address);
        if (address.size() > 12 || ReadAttribute(function + "/vendor") == "0x15b3") {
          tree.AddRdma(function);
        }
      }
    }
    const Lines view = Compare(top, "rdma.devices = 'mlx5_1'");
    EXPECT_THAT(With(view, "distance "), testing::AllOf(Not(IsEmpty()), Each(HasSubstr("mlx5_1"))));
    ExpectHidden(view, {"mlx5_0", SysfsTree::GuidOf(0)});
  }
}

TEST_P(CapturedTopology, CloudHosts) {
  for (const char* file :
       {"azhpc-images/ndv5-topo.xml", "aws-ofi-nccl/p4d-24xl-topo.xml", "hwloc/nvidiaDGX2.xml"}) {
    const Scratch top;
    if (IsOuter()) {
      SysfsTree tree(top.path());
      tree.AddFromXml(ReadFile(Captured(file)));
      // The DGX-2's file lists no NIC.
      for (const char* bus : {"00fe:00", "00ff:00"}) {
        tree.AddNic(tree.AddHostBridge(bus), bus + std::string(":00.0"), 0);
      }
    }
    const Lines view = Compare(top, "rdma.devices = 'mlx5_1'\ngpu.devices = [1, 2, 7]");
    EXPECT_EQ(With(view, "distance ").size(), 3) << file;
    EXPECT_THAT(With(view, "dangles"), IsEmpty());
    ExpectHidden(view, {"mlx5_0", SysfsTree::GuidOf(0)});
  }
}

}  // namespace
}  // namespace rdmashim::test
