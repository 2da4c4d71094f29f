// What the broker does to one request, apart from system calls.
#include <benchmark/benchmark.h>

#include "policy/reader.h"
#include "protocol/window.h"
#include "tests/unit/wire.h"
#include "verbs/layout.h"

namespace rdmashim {
namespace {

void DecodeAndJudge(benchmark::State& state) {
  const test::Wire wire = test::Legacy(IB_USER_VERBS_CMD_REG_MR, ib_uverbs_reg_mr{});
  const policy::RequestRules rules;
  for ([[maybe_unused]] auto iteration : state) {
    verbs::Request request;
    benchmark::DoNotOptimize(verbs::DecodeVerbs(wire.used(), request));
    benchmark::DoNotOptimize(policy::FirstRefused(rules, request));
  }
}
BENCHMARK(DecodeAndJudge);

void FindPeer(benchmark::State& state) {
  std::string text = "rdma.peers = [";
  for (int64_t i = 0; i < state.range(); ++i) {
    text += "'10." + std::to_string(i / 128) + "." + std::to_string(i % 128 * 2) + ".0/24',";
  }
  const policy::Policy policy = policy::ParsePolicy(text + "]", "").value();
  const policy::Need peer = {.key = policy::Key::kPeers,
                             .address = {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 255, 255, 10, 0, 0, 7}}};
  for ([[maybe_unused]] auto iteration : state) benchmark::DoNotOptimize(policy.Allows(peer));
}
BENCHMARK(FindPeer)->Arg(1)->Arg(10000);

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
