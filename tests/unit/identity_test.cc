#include "policy/identity.h"

#include <gmock/gmock.h>

#include "absl/strings/str_cat.h"
#include "control/registry.h"
#include "policy/cut.h"
#include "policy/explain.h"
#include "policy/reader.h"
#include "tenancy/hold_store.h"

namespace rdmashim::policy {
namespace {

std::string PodEntry(const std::string& written) {
  const absl::StatusOr<Policy> policy = ParsePolicy("rdma.peers = '" + written + "'", "p");
  return policy.ok() ? (*policy)[Key::kPeers].entries.at(0)
                     : std::string(policy.status().message());
}

TEST(PodPeers, AreReadAsKubectlWritesThemAndKeepTheCaseOfLabels) {
  EXPECT_EQ(PodEntry(" PODS:Storage / App == MinIO , tier notin ( a, b ),!x.io/y,z "),
            "pods:storage/App=MinIO,tier notin (a,b),!x.io/y,z");
  EXPECT_EQ(PodEntry("pods:storage/"), "pods:storage/");
  for (const char* bad : {"pods:", "pods:storage", "pods:/app=a", "pods:a/b=c d", "pods:a/b in c",
                          "pods:a/b in (c", "pods:a/b,", "pods:a/!b=c", "pods:a/b;c", "pods:*/"})
    EXPECT_THAT(PodEntry(bad), testing::HasSubstr("pods:storage/app=minio")) << bad;
  EXPECT_THAT(PodEntry("pods:a/" + std::string(199, 'b')), testing::HasSubstr("at most 200 bytes"));
  std::string many = "rdma.peers = [";
  for (int i = 0; i < 16; ++i) absl::StrAppend(&many, "'pods:a/b=", i, "',");
  EXPECT_TRUE(ParsePolicy(many + "]", "").ok());
  EXPECT_FALSE(ParsePolicy(many + "'pods:a/']", "").ok());
}

TEST(PodPeers, SelectByLabelsWithinTheirNamespaceAlone) {
  const Identity minio = {
      .owner = "1", .space = "storage", .labels = {{"app", "minio"}, {"tier", ""}}};
  const auto selects = [&](const std::string& entry) {
    return HasName(NamesOf(minio, {}, std::array{entry}), entry);
  };
  for (const char* entry : {"pods:storage/", "pods:storage/app=minio,tier",
                            "pods:storage/tier=", "pods:storage/app in (a,minio)",
                            "pods:storage/gone!=a", "pods:storage/!gone"})
    EXPECT_TRUE(selects(entry)) << entry;
  for (const char* entry :
       {"pods:stor/", "pods:storage-2/app=minio", "pods:storage/app=Minio",
        "pods:storage/app=minio,gone", "pods:storage/app notin (a,minio)", "pods:storage/!tier"})
    EXPECT_FALSE(selects(entry)) << entry;
}

TEST(Owners, AreRelatedOnlyByWhatBothHave) {
  const auto job = [](const char* id, const char* part, const char* user) {
    return control::IdentityOf(
        {{{"job", id}, {"user", user}, {"account", "physics"}}, {absl::StrCat("job:", part)}}, id);
  };
  EXPECT_EQ(NamesOf(job("16", "15+1", "ann"), job("15", "15+0", "ann"), {}),
            "self\njob\naccount\nuser\n");
  EXPECT_EQ(NamesOf(job("16", "15_1", "bob"), job("15", "15_2", "ann"), {}), "account\n");
  const auto container = [](const char* id) {
    return control::IdentityOf({{{"container", "a"}}}, id);
  };
  EXPECT_EQ(NamesOf(container("1"), container("2"), {}), "");
}

TEST(Owners, AllowAPeerOnlyByAnEntryThatThePolicyHasAndAreNoPeersToCut) {
  const Policy policy = ParsePolicy("rdma.peers = ['Account', 'self']", "").value();
  const auto allows = [&](const char* names) {
    return policy.Allows({.key = Key::kPeers, .address = verbs::Gid{1}, .names = names});
  };
  EXPECT_TRUE(allows("user\naccount\n"));
  // "self" also needs one of the sandbox's own addresses, which Need::self says.
  EXPECT_FALSE(allows("self\njob\nuser\naccounts\n"));
  for (const char* entry : {"namespace", "pods:a/b"}) EXPECT_FALSE(ParseCutPeers({entry}).ok());
}

TEST(Owners, ARefusalSaysThatItIsTheOwnerInAnyLayer) {
  const Policy rule = ParsePolicy("rdma.peers = 'job'", "").value();
  const Layers under_ceiling(
      {{Layer::Kind::kCeiling, "c", rule}, {Layer::Kind::kJob, "", Policy()}});
  for (const Layers& layers : {Layers(rule), under_ceiling}) {
    Need peer = {.key = Key::kPeers, .value = 7};
    EXPECT_THAT(Explain(layers, peer), testing::Not(testing::HasSubstr("owner")));
    peer.names = "account\n";
    EXPECT_THAT(Explain(layers, peer),
                testing::HasSubstr("does not name the owner of the peer at lid:7"));
  }
}

TEST(Holder, SurvivesItsTextAndNoOtherIsBelieved) {
  const tenancy::Holder holder = {"5c1e", 7, 8, 300, 9, "0a7d", "job\npods:a/b in (c,d)\n"};
  EXPECT_EQ(tenancy::Holder::Decode(holder.Encode()).value_or(tenancy::Holder()).Encode(),
            holder.Encode());
  for (const char* bad :
       {"", "2 5c1e 7 8 300 9  ", "1 ../x 7 8 300 9  ", "1 5c1e -1 8 300 9  ", "1 5c1e 7 8"})
    EXPECT_FALSE(tenancy::Holder::Decode(bad)) << bad;
}

}  // namespace
}  // namespace rdmashim::policy
