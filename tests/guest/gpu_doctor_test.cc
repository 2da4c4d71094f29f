// What `rdmashim doctor` says of NVIDIA's driver, on the stand-in.
#include <gmock/gmock.h>

#include "tests/guest/standin.h"
#include "tests/guest/stock.h"

namespace rdmashim::test {
namespace {

TEST(GpuDoctor, SaysWhetherAGpuMayRingANic) {
  const StandIns hardware;
  EXPECT_THAT(Rdmashim({"doctor"}).out, testing::ContainsRegex("warn +peer_mappings"));
  for (const std::string value : {"0", "1"}) {
    const HostChange registry("echo 'RegistryDwords: \"PeerMappingOverride=" + value +
                                  ";\"' >/run/params; "
                                  "mount --bind /run/params /proc/driver/nvidia/params",
                              "umount /proc/driver/nvidia/params");
    EXPECT_THAT(Rdmashim({"doctor"}).out,
                testing::ContainsRegex(value == "1" ? "ok +peer_mappings" : "warn +peer_mappings"));
  }
}

TEST(GpuDoctor, NamesADriverThatWouldCloseTheBrokersFds) {
  for (const std::string driver : {"570.153.02", "570.158.01"}) {
    const StandIns hardware(driver);
    EXPECT_THAT(Rdmashim({"doctor"}).out,
                testing::ContainsRegex(driver == "570.158.01" ? "ok +mig_fds" : "warn +mig_fds"));
  }
}

}  // namespace
}  // namespace rdmashim::test
