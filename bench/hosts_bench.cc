// Peers by name, at a site of 100,000 nodes that each have two addresses and a LID.
#include <benchmark/benchmark.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/files.h"
#include "policy/hosts.h"
#include "policy/layers.h"
#include "policy/reader.h"

namespace rdmashim {
namespace {

constexpr int64_t kSiteNodes = 100'000;

struct HostsFile {
  explicit HostsFile(int64_t nodes) {
    std::string text;
    for (int64_t i = 1; i <= nodes; ++i) {
      absl::StrAppendFormat(&text, "n%d 10.%d.%d.%d fe80::a288:c2ff:%x:%x lid:%d\n", i, i >> 16,
                            i >> 8 & 255, i & 255, i * 7919 & 0xffff, i >> 16, i % 49151 + 1);
    }
    if (!UniqueFd(mkstemp(path.data())) || !WritePrivateFile(path, text).ok()) abort();
  }
  HostsFile(const HostsFile&) = delete;
  HostsFile& operator=(const HostsFile&) = delete;
  ~HostsFile() { unlink(path.c_str()); }

  std::string path = std::filesystem::temp_directory_path() / "rdmashim-bench-XXXXXX";
};

// From a policy's text to its layers.
void LoadPeers(benchmark::State& state, const std::string& entries) {
  const HostsFile hosts(kSiteNodes);
  for ([[maybe_unused]] auto iteration : state) {
    policy::Policy job = policy::ParsePolicy("rdma.peers = [" + entries + "]", "").value();
    if (!policy::AddNamedPeers(job[policy::Key::kPeers], std::nullopt, hosts.path).ok()) abort();
    benchmark::DoNotOptimize(policy::Layers(std::move(job)));
  }
}

void HostsReadOnly(benchmark::State& state) {
  const HostsFile hosts(kSiteNodes);
  for ([[maybe_unused]] auto iteration : state) benchmark::DoNotOptimize(ReadWholeFile(hosts.path));
}
BENCHMARK(HostsReadOnly);

void HostsResolve(benchmark::State& state) {
  LoadPeers(state, absl::StrCat("'host:n[1-", state.range(), "]'"));
}
BENCHMARK(HostsResolve)->Arg(1)->Arg(10'000)->Arg(kSiteNodes);

void HostsEntries(benchmark::State& state) {
  std::string entries;
  for (int64_t i = 1; i <= state.range(); ++i) absl::StrAppend(&entries, "'host:n", i, "',");
  LoadPeers(state, entries);
}
BENCHMARK(HostsEntries)->Arg(5'000)->Arg(50'000);

void HostsRefuse(benchmark::State& state) {
  std::string text = "rdma.peers = [";
  while (text.size() < (1 << 20) - 32) text += "'host:n[1-131072]',";
  text += "]";
  for ([[maybe_unused]] auto iteration : state) {
    if (policy::ParsePolicy(text, "").ok()) abort();
  }
}
BENCHMARK(HostsRefuse);

void HostsNameOf(benchmark::State& state) {
  const policy::HostNames names = policy::HostNames::Read(HostsFile(state.range()).path).value();
  for ([[maybe_unused]] auto iteration : state) {
    benchmark::DoNotOptimize(names.NameOf("lid:999"));
    benchmark::DoNotOptimize(names.NameOf("192.0.2.1"));
  }
}
BENCHMARK(HostsNameOf)->Arg(1'000)->Arg(kSiteNodes);

}  // namespace
}  // namespace rdmashim
