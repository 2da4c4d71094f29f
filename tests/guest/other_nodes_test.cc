// Nodes that give RDMA or GPU memory past the broker. Each stands in under its usual name, with the
// numbers of a harmless device that the guest has.
#include <fcntl.h>
#include <gmock/gmock.h>

#include "tests/guest/bundle.h"
#include "tests/guest/fixture.h"
#include "tests/guest/outside.h"

namespace rdmashim::test {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

class OtherNodes : public GuestTest {
  const HostChange nodes_{
      "mkdir /dev/dri /run/dev; cd /dev; mknod -m 666 cxi0 c 7 0; mknod -m 666 hfi1_0 c 7 128; "
      "mknod -m 666 kfd c 7 1; mknod -m 666 dri/renderD128 c 7 64; mount -t devtmpfs dev /run/dev",
      "umount /run/dev; cd /dev; rm -r /run/dev cxi0 hfi1_0 kfd dri"};
};
INSTANTIATE_TEST_SUITE_P(, OtherNodes, testing::Values(User::kRoot), UserName);

constexpr auto kOtherNodes =
    std::to_array<std::pair<const char*, const char*>>({{"rdma.cxi", "/dev/cxi0"},
                                                        {"rdma.hfi1", "/dev/hfi1_0"},
                                                        {"gpu.kfd", "/dev/kfd"},
                                                        {"gpu.dri", "/dev/dri/renderD128"}});

TEST_P(OtherNodes, EachKeyShutsItsOwnAndTheyAreOpenByDefault) {
  for (const auto& [key, shut] : kOtherNodes) {
    const Outcome outcome = Confined(std::string(key) + " = false", [shut = std::string(shut)] {
      for (const auto& [unused, path] : kOtherNodes) {
        EXPECT_EQ(ErrorOf(open(path, O_RDWR)), path == shut ? ENOENT : 0) << path;
        for (const std::string& name : {std::string(path), "/run" + std::string(path)}) {
          EXPECT_EQ(ErrorOf(syscall(SYS_openat, AT_FDCWD, name.c_str(), O_RDWR)),
                    path == shut ? EACCES : 0)
              << name;
        }
      }
    });
    if (IsOuter()) {
      EXPECT_THAT(outcome.err, HasSubstr(std::string(key) + " is off"));
    }
  }
}

TEST_P(OtherNodes, ARuleShutsThoseThatWouldUndoIt) {
  for (const auto& [rule, shut] :
       {std::pair("rdma.peers = 'self'", "rdma"), {"gpu.devices = []", "gpu"}}) {
    const Outcome outcome = NativeAndConfined(rule, [shut = shut](bool confined) {
      for (const auto& [key, path] : kOtherNodes) {
        const bool is_shut = confined && std::string_view(key).starts_with(shut);
        EXPECT_EQ(ErrorOf(open(path, O_RDWR)), is_shut ? ENOENT : 0) << path;
        EXPECT_EQ(ErrorOf(syscall(SYS_openat, AT_FDCWD, path, O_RDWR)), is_shut ? EACCES : 0);
      }
    });
    if (IsOuter()) {
      EXPECT_THAT(outcome.err, HasSubstr("would not hold there; to allow this all the same"));
    }
  }
}

TEST_P(OtherNodes, CheckAndDoctorNameOneThatAPolicyOpensBesideARuleWhichItUndoes) {
  const auto said = [](const std::string& policy) {
    const Scratch folder;
    const std::string file = folder.Write("policy.toml", policy);
    EXPECT_THAT(Execute({.argv = {"true"}, .policy = policy}).err, IsEmpty());
    return std::array{
        Rdmashim({"check", file}).out,
        Execute({.argv = {Built("rdmashim"), "doctor"}, .mode = Mode::kNative, .policy = policy})
            .out};
  };
  for (const std::string& text :
       said("rdma = {peers = 'self', cxi = true}\ngpu = {dmabuf = false, dri = true}")) {
    EXPECT_THAT(text, HasSubstr("/dev/cxi0 is open, and rdma.peers does not hold there"));
    EXPECT_THAT(text, HasSubstr("/dev/dri/renderD128 is open, and gpu.dmabuf does not hold there"));
  }
  for (const char* harmless : {"rdma.cxi = true", "rdma.peers = 'self'"}) {
    for (const std::string& text : said(harmless)) EXPECT_THAT(text, Not(HasSubstr(" is open")));
  }
}

TEST_P(OtherNodes, ALearntPolicyKeepsThemOpenAsTheirUseIsNotSeen) {
  const Words opens = {"sh", "-c", "true </dev/cxi0 </dev/kfd"};
  const Outcome learnt = Rdmashim(Join({"learn", "-o", "-", "--"}, opens));
  EXPECT_EQ(Execute({.argv = opens, .policy = learnt.out}).status, 0) << learnt;
}

TEST_P(OtherNodes, ApplySaysThatItCannotShutOne) {
  const Outside outside;
  Confined("", [] {
    const Outcome outcome = Outside::Apply("gpu.kfd = false");
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.out, HasSubstr("gpu.kfd holds only from a start"));
  });
}

TEST_P(OtherNodes, AContainerThatHasNoOtherNodeLosesItToo) {
  Bundle bundle("runc", {"/dev/cxi0"}, "(true </dev/cxi0) 2>/dev/null && echo opened || echo shut");
  EXPECT_EQ(bundle.Run().out, "opened\n");
  const SiteFile ceiling("policy.toml", "rdma.cxi = false");
  EXPECT_EQ(bundle.Run(false).out, "opened\n");
  const Outcome outcome = bundle.Run();
  EXPECT_EQ(outcome.out, "shut\n") << outcome;
}

}  // namespace
}  // namespace rdmashim::test
