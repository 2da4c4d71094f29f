// Reading the host: its mounts, its node numbers and its devices.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/sysmacros.h>

#include <filesystem>

#include "confine/guarded_nodes.h"
#include "grant/rdma_grant.h"
#include "host/nodes.h"
#include "tests/support/launch.h"

namespace rdmashim {
namespace {

using testing::ElementsAre;
using testing::UnorderedElementsAre;

TEST(NodePaths, FindsEveryMountOfTheHostsDev) {
  EXPECT_THAT(
      host::NodePaths("20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
                      "21 20 0:5 / /dev rw shared:2 - devtmpfs udev rw\n"
                      "22 20 0:5 / /my\\040jail/dev rw - devtmpfs udev rw\n"
                      "23 20 0:5 /infiniband/uverbs0 /one rw - devtmpfs udev rw\n"
                      "24 20 0:5 /null /masked rw - devtmpfs udev rw\n"
                      "25 20 8:1 / /alias rw - ext4 /dev/sda1 rw\n"
                      "26 20 0:5 /nvidia3 /two/gpu rw - devtmpfs udev rw\n"),
      UnorderedElementsAre("/dev/infiniband", "/my jail/dev/infiniband", "/one", "/two/*",
                           "/dev/nvidia-caps", "/dev/nvidia-caps-imex-channels",
                           "/my jail/dev/nvidia-caps", "/my jail/dev/nvidia-caps-imex-channels"));
}

TEST(NodePaths, FollowsAContainersOwnDev) {
  EXPECT_THAT(host::NodePaths("20 1 0:40 / / rw - overlay overlay rw\n"
                              "21 20 0:41 / /dev rw - tmpfs tmpfs rw\n"
                              "22 20 0:41 / /chroot/dev rw - tmpfs tmpfs rw\n"
                              "23 20 0:42 / /tmp rw - tmpfs tmpfs rw\n"),
              UnorderedElementsAre("/dev/infiniband", "/chroot/dev/infiniband", "/dev/nvidia-caps",
                                   "/dev/nvidia-caps-imex-channels", "/chroot/dev/nvidia-caps",
                                   "/chroot/dev/nvidia-caps-imex-channels"));
}

TEST(NodePatterns, CoverTheAllocatedMajorsAndRdmaCmAlone) {
  const auto patterns = confine::NodePatterns(
      "Character devices:\n 10 misc\n510 infiniband_verbs\n", makedev(10, 120));
  const auto guarded = [&](dev_t number) {
    return std::ranges::any_of(patterns, [&](const auto& one) { return one.Matches(number); });
  };
  EXPECT_TRUE(guarded(makedev(231, 192)) && guarded(makedev(510, 700)) &&
              guarded(makedev(10, 120)));
  EXPECT_FALSE(guarded(makedev(10, 232)) || guarded(makedev(1, 3)));
}

class GrantTest : public testing::Test {
 protected:
  void AddDevice(int index, const std::string& name, const std::string& guid,
                 const std::string& pci) {
    namespace fs = std::filesystem;
    const std::string node = "class/infiniband_verbs/uverbs" + std::to_string(index);
    std::ignore = sys_.Write(node + "/ibdev", name + "\n");
    std::ignore = sys_.Write(node + "/dev", "231:" + std::to_string(192 + index) + "\n");
    const fs::path device =
        fs::path(sys_.Write("class/infiniband/" + name + "/node_guid", guid)).parent_path();
    const fs::path function = fs::path(sys_.Write("devices/" + pci + "/vendor", "")).parent_path();
    std::error_code exists;
    fs::create_symlink(function, device / "device", exists);
    fs::create_symlink("../../bus/pci", function / "subsystem", exists);
  }

  [[nodiscard]] grant::RdmaGrant GrantOf(const std::vector<std::string>& patterns) const {
    return grant::RdmaGrant(policy::Layers(policy::Policy()).WithOptions(patterns, {}),
                            sys_.path());
  }

  static bool Grants(const grant::RdmaGrant& grant, unsigned index) {
    return grant.Find(makedev(231, 192 + index)).value().granted();
  }

  test::Scratch sys_;
};

TEST_F(GrantTest, MatchesNamesGlobsAndPciAddresses) {
  AddDevice(0, "mlx5_0", "0000:0000:0000:0001", "0000:1a:00.0");
  AddDevice(1, "efa_0", "0000:0000:0000:0002", "0000:1b:00.0");
  for (const char* pattern : {"mlx5_0", "mlx*", "0000:1a:00.0", "1A:00.0"}) {
    const grant::RdmaGrant grant = GrantOf({pattern});
    EXPECT_TRUE(Grants(grant, 0) && grant.FindByGuid(1, 1).granted()) << pattern;
    EXPECT_FALSE(Grants(grant, 1) || grant.FindByGuid(2, 2).granted()) << pattern;
  }
  EXPECT_THAT(GrantOf({"mlx5_1"}).warnings(), ElementsAre(testing::HasSubstr("has efa_0, mlx5_0")));
}

TEST_F(GrantTest, StaysWithTheHardwareWhenADriverRestartSwapsNamesAndNumbers) {
  AddDevice(0, "mlx5_0", "0000:0000:0000:0001", "0000:1a:00.0");
  AddDevice(1, "mlx5_1", "0000:0000:0000:0002", "0000:1b:00.0");
  const grant::RdmaGrant grant = GrantOf({"mlx5_0"});
  ASSERT_TRUE(Grants(grant, 0));
  std::filesystem::remove_all(sys_.path() + "/class");
  AddDevice(0, "mlx5_0", "0000:0000:0000:0002", "0000:1b:00.0");
  AddDevice(1, "mlx5_1", "0000:0000:0000:0001", "0000:1a:00.0");
  EXPECT_FALSE(Grants(grant, 0) || grant.ShowsName("mlx5_0"));
  EXPECT_TRUE(Grants(grant, 1) && grant.ShowsName("mlx5_1"));
  AddDevice(0, "mlx5_0", "0000:0000:0000:0009", "0000:1b:00.0");
  EXPECT_FALSE(Grants(grant, 0)) << "with a new GUID";
}

TEST_F(GrantTest, NewHardwareIsMatchedWhenItAppearsButNeverJoinsAContainer) {
  const grant::RdmaGrant named = GrantOf({"mlx5_0"});
  const grant::RdmaGrant container(policy::Layers(policy::Policy()), sys_.path(),
                                   {{makedev(231, 192)}});
  EXPECT_TRUE(named.HidesAll());
  AddDevice(0, "mlx5_0", "0000:0000:0000:0001", "0000:1a:00.0");
  AddDevice(1, "mlx5_1", "0000:0000:0000:0002", "0000:1b:00.0");
  EXPECT_TRUE(Grants(named, 0));
  EXPECT_FALSE(Grants(named, 1) || named.HidesAll() || Grants(container, 0));
}

TEST_F(GrantTest, ASharedGuidIsNotGrantedUnlessTheKernelNamesTheDevice) {
  AddDevice(0, "mlx5_0", "0000:0000:0000:0001", "0000:1a:00.0");
  AddDevice(1, "mlx5_1", "0000:0000:0000:0001", "0000:1a:00.1");
  EXPECT_TRUE(GrantOf({"mlx5_0"}).FindByGuid(1, UINT32_MAX).hidden);
}

}  // namespace
}  // namespace rdmashim
