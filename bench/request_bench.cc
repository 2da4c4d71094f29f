// What the broker does to one request, apart from system calls.
#include <benchmark/benchmark.h>

#include "policy/verdict.h"
#include "protocol/window.h"
#include "tests/unit/wire.h"
#include "verbs/layout.h"

namespace rdmashim {
namespace {

void DecodeAndJudge(benchmark::State& state) {
  const test::Wire wire = test::Legacy(IB_USER_VERBS_CMD_REG_MR, ib_uverbs_reg_mr{});
  const policy::Rules rules;
  for ([[maybe_unused]] auto iteration : state) {
    verbs::Request request;
    benchmark::DoNotOptimize(verbs::DecodeVerbs(wire.used(), request));
    benchmark::DoNotOptimize(policy::Judge(rules, request));
  }
}
BENCHMARK(DecodeAndJudge);

void WriteHead(benchmark::State& state) {
  const test::Wire wire = test::Legacy(IB_USER_VERBS_CMD_REG_MR, ib_uverbs_reg_mr{});
  std::vector<std::byte> sealed(protocol::kSealedBytes);
  for ([[maybe_unused]] auto iteration : state) {
    verbs::WriteHead(wire.request, sealed, protocol::TailAddress(0));
    benchmark::ClobberMemory();
  }
}
BENCHMARK(WriteHead);

}  // namespace
}  // namespace rdmashim
