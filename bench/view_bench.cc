// Building the view of a host with 8 GPUs and 10 RDMA devices.
#include <benchmark/benchmark.h>

#include <filesystem>

#include "grant/grant.h"
#include "tests/support/sysfs_tree.h"

namespace rdmashim {
namespace {

// All that start-up does for it, with this many NICs and GPUs granted.
void BuildView(benchmark::State& state) {
  std::string top = std::filesystem::temp_directory_path() / "rdmashim-bench-XXXXXX";
  if (mkdtemp(top.data()) == nullptr) return state.SkipWithError("cannot write in /tmp");
  test::SysfsTree tree(top);
  tree.AddTrainingHost();
  std::vector<std::string> nics;
  std::vector<std::string> gpus;
  while (std::ssize(nics) < state.range()) {
    nics.push_back("mlx5_" + gpus.emplace_back(std::to_string(nics.size())));
  }
  const policy::Layers layers{policy::Policy()};
  for ([[maybe_unused]] auto iteration : state) {
    const grant::Grant grant(layers, {nics, gpus}, host::ListGpus(tree.sys()), tree.sys());
    benchmark::DoNotOptimize(sysfs::BuiltView(grant.Selection()));
  }
  std::filesystem::remove_all(top);
}
BENCHMARK(BuildView)->RangeMultiplier(2)->Range(1, 8)->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace rdmashim
