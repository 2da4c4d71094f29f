// The ways in which honest jobs lose the shim. They keep it, are served without it, or are told.
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "host/netlink.h"
#include "tests/guest/bundle.h"
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"
#include "tests/guest/records.h"

namespace rdmashim::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

RDMASHIM_GUEST_SUITE(LostShim);
RDMASHIM_ROOT_SUITE(RootLostShim);

TEST_P(LostShim, ADeepBoundPlugInReachesDevicesAndKeepsItsOwnSymbols) {
  NativeAndConfined("", [](bool /*confined*/) {
    void* plugin = dlopen("libdeep_plugin.so", RTLD_LAZY | RTLD_DEEPBIND);
    ASSERT_NE(plugin, nullptr) << dlerror();
    EXPECT_EQ(reinterpret_cast<int (*)()>(dlsym(plugin, "Check"))(), 3);
    EXPECT_EQ(Loopback().RoundTrip("as before"), "as before");
  });
}

TEST_P(RootLostShim, SuAndACleanEnvironmentKeepTheDevices) {
  const Outcome outcome =
      Execute({.argv = {"env", "-i", "su", "-s", "/bin/sh", "-l", "nobody", "-c", "ibv_devinfo"},
               .mode = Mode::kRun,
               .policy = kOnlyRxe0});
  EXPECT_THAT(outcome.out,
              AllOf(HasSubstr("rxe0"), HasSubstr("PORT_ACTIVE"), Not(HasSubstr("rxe1"))))
      << outcome;
}

TEST_P(RootLostShim, AProgramWithAFileCapabilityIsConfinedAndServedOrDoctorSaysWhyNot) {
  const Scratch folder;
  const std::string app = folder.path() + "/app";
  Shell("cd " + folder.path() +
        "; cp /usr/bin/ibv_devinfo app; cp /bin/sh shell; echo \"#! $PWD/shell -e \" >script;"
        "echo 'true 3<>/dev/infiniband/uverbs0; echo $- $1' >>script; chmod 755 script;"
        "setcap cap_ipc_lock+ep app cap_ipc_lock+ep shell");
  const auto run = [](Mode mode, const Words& words) {
    return Execute({.argv = words, .mode = mode, .user = User::kNobody, .policy = kOnlyRxe0}).out;
  };
  for (const Words& words : {Words{app}, Words{"bash", "-c", "exec -a other " + app}}) {
    EXPECT_THAT(run(Mode::kRun, words), AllOf(HasSubstr("PORT_ACTIVE"), Not(HasSubstr("rxe1"))));
  }
  EXPECT_EQ(run(Mode::kRun, {"env", folder.path() + "/script", "word"}), "e word\n");

  // No code of rdmashim's runs here.
  EXPECT_THAT(run(Mode::kPreload, {app}), HasSubstr("rxe1"));
  for (const auto& [program, says] :
       {std::pair(app, "fail .*/app has a file capability.* runs unconfined"),
        {folder.path() + "/script", "fail .*/shell has a file capability"},
        {"su", "fail .*/su is setuid"},
        {"busybox", "fail .*/busybox is static"},
        {"absent", "fail .* absent is no program"},
        {"ibv_devinfo", "ok .*/ibv_devinfo loads the shim"}}) {
    EXPECT_THAT(Rdmashim({"doctor", program}).out, testing::ContainsRegex(says));
  }
}

// The first has /etc as a read-only volume, and the second in its image, with a line of its own.
TEST_P(RootLostShim, AContainersProgramKeepsBothItsFileCapabilityAndTheShim) {
  for (const bool in_image : {false, true}) {
    Bundle bundle(in_image ? "crun" : "runc", {kNode0},
                  "/app -d rxe0 && /status -e CapEff -e libm.so /proc/self/status /proc/self/maps");
    Shell("cd " + bundle.folder.path() +
          "/rootfs; cp /usr/bin/ibv_devinfo app; cp /bin/grep status;"
          "setcap cap_ipc_lock+ep app cap_ipc_lock+ep status");
    if (in_image) {
      bundle.spec["mounts"].erase(5);
      Shell("cd " + bundle.folder.path() +
            "/rootfs/etc; cp -r /etc/libibverbs.d .; ls /usr/lib/*/libm.so.6 >ld.so.preload");
    }
    bundle.spec["process"]["user"] = {{"uid", kNobody}, {"gid", kNobody}};
    bundle.spec["process"]["capabilities"] = {{"bounding", {"CAP_IPC_LOCK"}}};
    const Outcome outcome = bundle.Run();
    EXPECT_THAT(outcome.out, AllOf(HasSubstr("PORT_ACTIVE"), HasSubstr("0000000000004000")))
        << outcome;
    EXPECT_EQ(outcome.out.find("libm.so") != std::string::npos, in_image);
    EXPECT_EQ(access("/etc/ld.so.preload", F_OK), -1);
  }
}

// By system call, with the checks of Go's vishvananda/netlink.
Words ListDevicesAsGoDoes() {
  const long fd = syscall(SYS_socket, AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_RDMA, 0L);
  sockaddr_nl address = {AF_NETLINK, 0, 0, 0};
  const int on = 1;
  EXPECT_EQ(syscall(SYS_bind, fd, &address, sizeof address), 0);
  EXPECT_EQ(syscall(SYS_setsockopt, fd, SOL_NETLINK, NETLINK_EXT_ACK, &on, sizeof on), 0);
  const nlmsghdr request = {sizeof request, host::NldevType(RDMA_NLDEV_CMD_GET),
                            NLM_F_REQUEST | NLM_F_DUMP, 1, 0};
  EXPECT_EQ(syscall(SYS_sendto, fd, &request, sizeof request, 0, &address, sizeof address),
            sizeof request);
  sockaddr_nl own{};
  socklen_t size = sizeof own;
  EXPECT_EQ(syscall(SYS_getsockname, fd, &own, &size), 0);
  EXPECT_EQ(own.nl_family, AF_NETLINK);
  Words names;
  for (std::string reply(8192, '\0');;) {
    sockaddr_nl from = {0, 0, 99, 0};
    size = sizeof from;
    const long got = syscall(SYS_recvfrom, fd, reply.data(), reply.size(), 0, &from, &size);
    EXPECT_TRUE(from.nl_family == AF_NETLINK && from.nl_pid == 0);
    if (got <= 0) return {};
    for (const host::Message& message :
         host::Message::Parse({reply.data(), static_cast<size_t>(got)})) {
      EXPECT_EQ(message.header.nlmsg_pid, own.nl_pid);
      if (message.header.nlmsg_type == NLMSG_DONE) return names;
      names.push_back(host::Attributes::Parse(message.body).Text(RDMA_NLDEV_ATTR_DEV_NAME));
    }
  }
}

TEST_P(LostShim, AProgramThatMakesItsOwnNetlinkCallsSeesItsDevices) {
  const Outcome outcome = NativeAndConfined(kOnlyRxe0, [](bool confined) {
    rlimit files{};
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = 1024;
    setrlimit(RLIMIT_NOFILE, &files);
    for (int i = 0; i < 2; ++i) {
      EXPECT_EQ(ListDevicesAsGoDoes(), confined ? Words{"rxe0"} : (Words{"rxe0", "rxe1"}));
    }
    getrlimit(RLIMIT_NOFILE, &files);
    EXPECT_EQ(files.rlim_cur, 1024);

    // Another socket under one of those numbers is left alone.
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    const int other = dup2(socket(AF_INET, SOCK_DGRAM, 0), static_cast<int>(files.rlim_max) - 1);
    EXPECT_EQ(ErrorOf(bind(other, SocketAddress("203.0.113.9", 0).get(), sizeof(sockaddr_in))),
              EADDRNOTAVAIL);
  });
  EXPECT_THAT(outcome.Messages(), IsEmpty());
}

TEST_P(LostShim, AVerbsProgramWithoutItIsNamedOnce) {
  const Outcome outcome = Execute({.argv = {"busybox", "env", "-i", "/usr/bin/ibv_devinfo"},
                                   .mode = Mode::kRun,
                                   .user = GetParam()});
  EXPECT_NE(outcome.status, 0);
  EXPECT_THAT(outcome.Messages(),
              ElementsAre(HasSubstr("ibv_devinfo runs without librdmashim.so")));
}

}  // namespace
}  // namespace rdmashim::test
