// The view's rules and `rdmashim topo`, on made-up trees.
#include <gmock/gmock.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "sysfs_overlay/view_builder.h"
#include "tests/support/launch.h"
#include "tests/support/sysfs_tree.h"

namespace rdmashim::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

TEST(NameFilter, MatchesNamesByShape) {
  sysfs::NameFilter filter;
  for (const char* name : {"mlx5_10", "0000:1a:00.0", "x", "7th"}) filter.Add(name);
  for (const char* name : {"mlx5_0", "mlx4_123", "ffff:ff:01.0", "10000:00:04.0", "x", "12th"}) {
    EXPECT_TRUE(filter.Matches(name)) << name;
  }
  for (const char* name : {"", "mlx5_", "mlx5_0.txt", "231:192", "face", "xx"}) {
    EXPECT_FALSE(filter.Matches(name)) << name;
  }
}

TEST(NameFilter, StillMatchesWhenItIsFull) {
  sysfs::NameFilter filter;
  std::vector<std::string> names;
  for (std::string name = "nic"; names.size() < 400; name += 'x') {
    filter.Add(names.emplace_back(name));
  }
  filter.Add(names.emplace_back("other"));
  for (const std::string& name : names) EXPECT_TRUE(filter.Matches(name)) << name;
}

class Host : public testing::Test {
 protected:
  Host() { tree_.AddTrainingHost(); }

  [[nodiscard]] std::string At(const std::string& path) const {
    return Canonical(tree_.sys() + path);
  }

  [[nodiscard]] Outcome Topo(std::vector<std::string> words) const {
    words.insert(words.begin(), {Built("rdmashim"), "topo", "--sysfs-root", top_.path()});
    return Execute({.argv = words, .mode = Mode::kNative});
  }

  Scratch top_;
  SysfsTree tree_{top_.path()};
};

TEST_F(Host, AHiddenNicsEthernetInterfaceStaysWhileItIsUp) {
  const std::string netdev = At("/class/net/ib3").substr(top_.path().size() + 1);
  std::ignore = top_.Write(netdev + "/type", "1\n");
  for (const bool up : {true, false}) {
    std::ignore = top_.Write(netdev + "/flags", up ? "0x1003\n" : "0x1002\n");
    const sysfs::BuiltView view({.root = tree_.sys(), .devices = {{"mlx5_0"}}});
    EXPECT_EQ(view.get().Hides(At("/class/net/ib3/device/vendor")), !up);
    EXPECT_EQ(view.get().Hides(At("/class/net/ib3")), !up);
    EXPECT_TRUE(view.get().Hides(At("/class/infiniband/mlx5_3")));
    EXPECT_FALSE(view.get().Hides("/a/copy" + At("/class/infiniband/mlx5_3")));
  }
}

TEST_F(Host, TopoGivesEachDistance) {
  const auto report = nlohmann::json::parse(Topo({"--json"}).out);
  EXPECT_EQ(report["gpus"].size(), 8);
  EXPECT_EQ(report["nics"].size(), 10);
  EXPECT_TRUE(report["warnings"].empty());
  for (const auto& [nic, distance] : {std::pair("mlx5_0", "PIX"),
                                      {"mlx5_9", "PIX"},
                                      {"mlx5_1", "PXB"},
                                      {"mlx5_2", "NODE"},
                                      {"mlx5_4", "SYS"}}) {
    EXPECT_EQ(report["gpus"][0]["distances"][nic], distance) << nic;
  }
}

TEST_F(Host, TopoDrawsTheGrantAndWarnsOfAFarGpu) {
  const Outcome outcome = Topo({"--device", "mlx5_0", "--gpu", "0", "--gpu", "4"});
  EXPECT_THAT(outcome.out,
              AllOf(testing::StartsWith("NUMA node 0\n└─ pci0000:00\n"),
                    HasSubstr("└─ 0000:06:00.0  mlx5_0 (InfiniBand)\n"),
                    HasSubstr("       mlx5_0\nGPU0   PIX\nGPU4   SYS\n"),
                    HasSubstr("warning: GPU4 has no granted NIC nearby (the nearest is SYS)"),
                    Not(HasSubstr("warning: GPU0")), Not(HasSubstr("mlx5_1"))));
}

TEST_F(Host, ABrokenTreeGivesWarningsAndNoCrash) {
  const std::string gpu = At("/bus/pci/devices/0000:05:00.0");
  fs::remove(gpu + "/numa_node");
  fs::create_directory(gpu + "/numa_node");
  fs::remove_all(At("/class/infiniband/mlx5_1"));
  fs::remove_all(At("/class/infiniband/mlx5_2/device"));
  fs::create_symlink("loop", tree_.sys() + "/class/infiniband/loop");
  const Outcome all = Topo({});
  EXPECT_EQ(all.status, 0);
  EXPECT_THAT(all.out, AllOf(HasSubstr("NUMA node unknown"), HasSubstr("mlx5_1 leads nowhere"),
                             HasSubstr("mlx5_2 leads nowhere"), HasSubstr("loop leads nowhere")));
  EXPECT_THAT(sysfs::BuiltView({.root = tree_.sys(), .devices = {{"mlx5_1"}}}).warnings(),
              ElementsAre(HasSubstr("mlx5_1 leads nowhere")));

  fs::remove_all(tree_.sys() + "/devices");
  const Outcome none = Topo({});
  EXPECT_EQ(none.status, 125);
  EXPECT_THAT(none.Messages(), ElementsAre(HasSubstr("no readable copy of /sys")));
}

}  // namespace
}  // namespace rdmashim::test
