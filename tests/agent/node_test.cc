// The files, programs and log that the agent keeps on a node.
#include <sys/inotify.h>

#include "agent/node/builds.h"
#include "agent/node/log_file.h"
#include "agent/node/node.h"
#include "agent/node/site_files.h"
#include "base/capture.h"
#include "base/files.h"
#include "tests/agent/fixture.h"

namespace rdmashim::test {
namespace {

using testing::ElementsAre;

class SiteFolder : public OnScratchNode {
 protected:
  absl::Status Write(const agent::SiteTexts& files) {
    agent::Changes changes = Reopen();
    return WriteSiteFiles(files, At("/etc/rdmashim"), changes);
  }

  const agent::SiteTexts good_ = {{"hosts", "node1 192.0.2.1"},
                                  {"policy.toml", "mode = 'audit'"},
                                  {"tenants/namespace/a.toml", "rdma.peers = 'host:node1'"}};
};

TEST_F(SiteFolder, FollowsTheSetAndIsLeftAsItWas) {
  Put("/etc/rdmashim/policies/own.toml", "# the operator's");
  const std::string before = Snapshot();
  ASSERT_THAT(Write(good_), IsOk());
  EXPECT_EQ(Read("/etc/rdmashim/tenants/namespace/a.toml"), "rdma.peers = 'host:node1'");
  ASSERT_THAT(Reopen().Set(agent::kUnappliedFlag, false), IsOk());
  ASSERT_THAT(Write(good_), IsOk());
  EXPECT_FALSE(Reopen().IsSet(agent::kUnappliedFlag));

  ASSERT_THAT(Write({{"policies/own.toml", "# the operator's"}}), IsOk());
  EXPECT_TRUE(Reopen().IsSet(agent::kUnappliedFlag));
  EXPECT_FALSE(Exists(At("/etc/rdmashim/policy.toml")));
  ASSERT_THAT(Write({{"policies/own.toml", "# changed"}}), IsOk());
  ASSERT_THAT(Reopen().UndoAll(), IsOk());
  EXPECT_EQ(Snapshot(), before);
}

TEST_F(SiteFolder, OneBadFileChangesNothing) {
  Put("/etc/rdmashim/default.toml", "rdma.limits.qps = 1");
  ASSERT_THAT(Write(good_), IsOk());
  const std::string before = Snapshot();
  for (const auto& [name, text, fault] : std::vector<std::array<std::string, 3>>{
           {"tenants/namespace/b.toml", "\nrdma.peer = 'self'",
            "/etc/rdmashim/tenants/namespace/b.toml:2"},
           {"hosts", "node2 192.0.2.2", "/etc/rdmashim/hosts has no line for node1"},
           {"hosts", "node1 192.0.2.999", "/etc/rdmashim/hosts:1"},
           {"policies/b.toml", "audit.file = '/no/such/log'", "/no/such/log"},
           {"runtime", "/usr/bin/rdmashim-runtime", "name runc or crun"},
           {"runtime", "rnuc", "has no program rnuc"},
           {"runtime", "/usr/bin", "has no program /usr/bin"},
           {"nvidia-driver-root", "", "absolute path"},
           {"default.toml", "", "default.toml of its own"}}) {
    agent::SiteTexts files = good_;
    files["policy.toml"] = "# a change that is good";
    files[name] = text;
    EXPECT_THAT(Write(files), FailsWith(fault));
    EXPECT_EQ(Snapshot(), before) << name;
  }
  agent::SiteTexts files = good_;
  files.erase("hosts");
  EXPECT_THAT(Write(files), FailsWith("has no line for node1"));
}

TEST_F(SiteFolder, WritesWhatEnforcesBeforeWhatOnlyObserves) {
  const UniqueFd watch(inotify_init1(IN_NONBLOCK));
  Put("/etc/rdmashim/own", "");
  Put("/etc/rdmashim/tenants/namespace/own", "");
  for (const char* folder : {"/etc/rdmashim", "/etc/rdmashim/tenants/namespace"})
    ASSERT_GT(inotify_add_watch(watch.get(), At(folder).c_str(), IN_MOVED_TO), 0);
  ASSERT_THAT(Write(good_), IsOk());
  std::string events(4096, ' ');
  ASSERT_GT(read(watch.get(), events.data(), events.size()), 0);
  EXPECT_LT(events.find("hosts"), events.find("a.toml"));
  EXPECT_LT(events.find("a.toml"), events.find("policy.toml"));
}

TEST_F(SiteFolder, KeepsTheRuntimeWhileTheNodeHasPods) {
  agent::Node node({.home = At("/home"), .site = At("/etc/rdmashim"), .configures_engine = false},
                   Reopen());
  const auto write = [&](const agent::SiteTexts& files, bool has_pods) {
    return node.WriteSite(files, [=] { return has_pods; });
  };
  ASSERT_THAT(write({{"runtime", "true"}}, false), IsOk());
  EXPECT_THAT(write({{"runtime", "false"}}, true), FailsWith("cannot change"));
  ASSERT_THAT(write({}, true), IsOk());
  EXPECT_EQ(Read("/etc/rdmashim/runtime"), "true");
  ASSERT_THAT(write({}, false), IsOk());
  EXPECT_FALSE(Exists(At("/etc/rdmashim/runtime")));
}

TEST_F(SiteFolder, TakesOverTheEarlierInstallersFiles) {
  Put("/etc/rdmashim/.from-configmap", "policy.toml\npolicies/gone.toml\n");
  for (const char* name : {"policy.toml", "policies/gone.toml", "policies/own.toml"})
    Put("/etc/rdmashim/" + std::string(name), "# earlier");
  ASSERT_THAT(Write({{"policy.toml", "# now"}}), IsOk());
  EXPECT_EQ(Shell("cd " + At("/etc/rdmashim") + "; grep -r . | sort"),
            "policies/own.toml:# earlier\npolicy.toml:# now\n");
}

using InstallDir = OnScratchNode;

TEST_F(InstallDir, IsRefusedIfItIsAnothersOrALaterReleases) {
  Put("/home/notes", "");
  EXPECT_THAT(agent::Changes::Open(At("/home")).status(), FailsWith("not the agent's"));
  Put("/home/changes.json", R"({"version": 2})");
  EXPECT_THAT(agent::Changes::Open(At("/home")).status(), FailsWith("a later release"));
  Put("/home/changes.json", R"({"version": 1, "fi)");
  EXPECT_THAT(agent::Changes::Open(At("/home")).status(), FailsWith("cannot read"));
}

TEST_F(InstallDir, KeepsABuildForAsLongAsAProcessRunsIt) {
  const std::string home = At("/home");
  Put("/image/librdmashim.so", "first");
  for (const char* name : {"/image/rdmashim", "/image/rdmashim-runtime"})
    std::filesystem::copy_file("/usr/bin/sleep", At(name));
  ASSERT_THAT(agent::InstallBuild(At("/image"), home), IsOk());
  const std::string first = Canonical(home + "/current");
  {
    const Child broker({{agent::InCurrentBuild(home, "rdmashim-runtime"), "100"}, Mode::kNative});
    ASSERT_TRUE(Eventually([&] { return !agent::CheckBuildsUnused(home).ok(); }));
    Put("/image/librdmashim.so", "second");
    ASSERT_THAT(agent::InstallBuild(At("/image"), home), IsOk());
    ASSERT_THAT(agent::RemoveUnusedBuilds(home), IsOk());
    EXPECT_THAT(agent::RemoveBuilds(home), FailsWith("process " + std::to_string(broker.pid())));
    Put("/run/other", "");
    ASSERT_THAT(agent::LinkEarlierBuilds(home, At("/run")), IsOk());
    EXPECT_EQ(Shell("cat " + At("/run/build-of-*/librdmashim.so")), "first");
  }
  ASSERT_THAT(agent::RemoveUnusedBuilds(home), IsOk());
  EXPECT_FALSE(Exists(first));
  ASSERT_THAT(agent::LinkEarlierBuilds(home, At("/run")), IsOk());
  EXPECT_THAT(ListFolder(At("/run")), ElementsAre("other"));

  Put("/image/rdmashim", "#!/bin/false\n");
  Put("/image/librdmashim.so", "third");
  EXPECT_THAT(agent::InstallBuild(At("/image"), home), FailsWith("--version` failed"));
  EXPECT_EQ(Read("/home/current/librdmashim.so"), "second");
}

using NodeLog = OnScratchNode;

TEST_F(NodeLog, IsFollowedThroughRotationAndTruncation) {
  const auto add = [&](const std::string& text) {
    std::ofstream(At("/log"), std::ios::app) << text;
  };
  add("earlier\n");
  agent::LogFollower follower(At("/log"));
  const auto news = [&] {
    std::vector<std::string> lines;
    follower.ReadNew([&](std::string_view line) { lines.emplace_back(line); });
    return lines;
  };
  add("one\ntw");
  EXPECT_THAT(news(), ElementsAre("one"));
  add("o\n" + std::string(agent::LogFollower::kLongestLine + 1, 'x') + "\nthree\n");
  ASSERT_THAT(agent::RotateLog(At("/log"), 100, 2), IsOk());
  add("four\n");
  EXPECT_THAT(news(), ElementsAre("two", "three", "four"));
  Put("/log", "5\n");
  EXPECT_THAT(news(), ElementsAre("5"));

  ASSERT_THAT(agent::RotateLog(At("/log"), 100, 2), IsOk());
  EXPECT_THAT(agent::FilesOfLog(At("/log")), ElementsAre(At("/log.1"), At("/log")));
  for (const char* text : {"6\n", "7\n"}) {
    ASSERT_THAT(agent::RotateLog(At("/log"), 1, 2), IsOk());
    add(text);
  }
  EXPECT_EQ(Shell("cat " + At("/log*")), "7\n6\n5\n");
}

TEST(Capture, SaysWhyAProgramFailedAndEndsOneThatHangs) {
  EXPECT_EQ(*Capture({"sh", "-c", "echo out; echo noise >&2"}).Output(), "out\n");
  EXPECT_THAT(Capture({"sh", "-c", "echo why >&2; exit 3"}).Output().status(),
              FailsWith("status 3: why"));
  EXPECT_THAT(Capture({"no-such-program"}).Output().status(), FailsWith("cannot run"));
  EXPECT_THAT(Capture({"sleep", "100"}, absl::Milliseconds(10)).Output().status(),
              FailsWith("did not end in 10ms"));
}

using ClaimsMarker = OnScratchNode;

TEST_F(ClaimsMarker, IsThereWhileAnyFileNamesOwnersAndLeavesNoTrace) {
  Put("/site/policy.toml", "rdma.peers = ['self', '10.0.0.0/8']  # not the job");
  const std::string before = Snapshot();
  const auto mark = [&] {
    agent::Node node({.home = At("/home"),
                      .site = At("/site"),
                      .claims_marker = At("/run/marker"),
                      .boot_rules = At("/tmpfiles.d/rules")},
                     Reopen());
    EXPECT_THAT(node.MarkClaims(), IsOk());
    return node.ClaimsAddresses();
  };
  EXPECT_FALSE(mark());
  EXPECT_EQ(Snapshot(), before);
  for (const std::string entry : {"job", "namespace", "pods:a/b=c"}) {
    Put("/site/tenants/namespace/a.toml", "rdma.peers = '" + entry + "'");
    EXPECT_TRUE(mark()) << entry;
    EXPECT_EQ(Read("/tmpfiles.d/rules"), "f " + At("/run/marker") + " 0644\n");
    Put("/site/tenants/namespace/a.toml", "");
    EXPECT_FALSE(mark());
    EXPECT_TRUE(std::filesystem::is_empty(At("/tmpfiles.d")));
  }
  Put("/site/tenants/namespace/a.toml", "rdma.peers = 'job'");
  EXPECT_TRUE(mark());
  std::filesystem::remove_all(At("/site/tenants"));
  ASSERT_THAT(Reopen().UndoAll(), IsOk());
  EXPECT_EQ(Snapshot(), before);
}

}  // namespace
}  // namespace rdmashim::test
