// A rule holds when every other key is left out.
#include "policy/implied.h"

#include <gmock/gmock.h>

#include "policy/explain.h"
#include "policy/reader.h"
#include "policy/types.h"

namespace rdmashim::policy {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::UnorderedElementsAreArray;

using KeyNames = std::vector<std::string>;

// The keys that the text leaves out, and that are not at their usual defaults.
KeyNames ImpliedBy(const std::string& text) {
  const Policy policy = ParsePolicy(text, "").value();
  KeyNames names;
  for (const KeyRow& row : kKeys) {
    if (!policy[row.key].set_in_file && policy[row.key].number != Policy()[row.key].number)
      names.push_back(NameOf(row.key));
  }
  return names;
}

TEST(ImpliedDefaults, EachRuleBringsWhatItNeedsAndNoMore) {
  const KeyNames nics = {"rdma.cxi", "rdma.hfi1"};
  const KeyNames gpus = {"gpu.kfd", "gpu.dri"};
  for (const auto& [text, implied] : std::vector<std::pair<const char*, KeyNames>>{
           {"", {}},
           {"rdma = {rdma_cm = false, devx = false, remote_access = ['read', 'write', 'atomic']}",
            {}},
           {"gpu.capabilities = ['compute', 'utility', 'graphics', 'video', 'profiling']", {}},
           {"gpu = {dmabuf = true, extra_controls = [], gdrcopy = false}", {}},
           {"rdma.devices = 'mlx5_0'", nics},
           {"rdma.remote_access = 'read'", nics},
           {"rdma.qp_types = 'rc'", nics},
           {"rdma.pkeys = 0xffff", nics},
           {"rdma.limits.pinned_memory = '1GiB'", nics},
           {"rdma.peers = 'self'", {"rdma.qp_types", "rdma.cxi", "rdma.hfi1"}},
           {"rdma = {peers = 'self', cxi = true, qp_types = 'ud'}", {"rdma.hfi1"}},
           {"gpu.devices = 0", gpus},
           {"gpu.dmabuf = false", gpus},
           {"gpu.capabilities = 'compute'", {"gpu.kfd", "gpu.dri", "gpu.strict"}},
           {"gpu = {capabilities = 'compute', strict = false}", gpus},
           {"mode = 'audit'\ngpu.capabilities = 'compute'", gpus},
           {"gpu.peermem = false",
            {"gpu.kfd", "gpu.dri", "gpu.storage", "gpu.gdrcopy", "gpu.strict"}}}) {
    EXPECT_THAT(ImpliedBy(text), UnorderedElementsAreArray(implied)) << text;
  }
  EXPECT_EQ(Policy()[Key::kDevx].number, kDevxVetted);
}

Layers Under(const std::string& ceiling, const std::string& job) {
  return Layers({{Layer::Kind::kCeiling, "ceiling.toml", ParsePolicy(ceiling, "").value()},
                 {Layer::Kind::kJob, "job.toml", ParsePolicy(job, "").value()}});
}

TEST(ImpliedDefaults, OnlyTheFileThatHasTheRuleCanLoosenIt) {
  const Need cxi = {.key = Key::kCxi};
  EXPECT_TRUE(Under("rdma.peers = 'self'", "rdma.cxi = true").Refuses(cxi));
  EXPECT_TRUE(Under("rdma.cxi = true", "rdma.peers = 'self'").Refuses(cxi));
  EXPECT_THAT(Explain(Under("", "rdma.peers = 'self'"), cxi),
              HasSubstr("rdma.cxi is off, as rdma.peers would not hold there"));
  const Layers strict = Under("gpu.capabilities = 'compute'", "gpu.strict = false");
  EXPECT_TRUE(strict.settings().gpu_strict());
  EXPECT_THAT(Notes(strict), Contains(HasSubstr("gpu.strict is not as the policy sets it")));
}

TEST(ImpliedDefaults, AFlagIsARuleToo) {
  EXPECT_TRUE(Under("", "").WithOptions({"mlx5_0"}, {}).Refuses({.key = Key::kHfi1}));
  EXPECT_FALSE(Under("", "").WithOptions({"mlx5_0"}, {}).Refuses({.key = Key::kDri}));
  EXPECT_TRUE(Under("", "").WithOptions({}, {"0"}).Refuses({.key = Key::kDri}));
  EXPECT_FALSE(Under("", "gpu.dri = true").WithOptions({}, {"0"}).Refuses({.key = Key::kDri}));
}

TEST(ImpliedDefaults, CheckNamesARuleThatAWrittenKeyUndoes) {
  const auto notes = [](const char* text) { return Notes(Layers(ParsePolicy(text, "").value())); };
  EXPECT_THAT(notes(""), IsEmpty());
  EXPECT_THAT(notes("gpu = {capabilities = 'compute', strict = false}"),
              Contains(HasSubstr("gpu.capabilities does not hold against a racing thread")));
  EXPECT_THAT(notes("gpu = {peermem = false, gdrcopy = true}"),
              Contains(HasSubstr("only hides the module, as gpu.gdrcopy needs")));
}

}  // namespace
}  // namespace rdmashim::policy
