// A command that runs in the broker. The host has no device, so /dev/null takes its place.
#include <benchmark/benchmark.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>

#include <csignal>
#include <thread>

#include "bench/in_child.h"
#include "broker/dispatch/dispatch.h"
#include "broker/state/configure.h"
#include "broker/state/sandbox.h"
#include "libshim/cm_client.h"
#include "libshim/verbs_client.h"
#include "verbs/builder.h"
#include "verbs/table.h"

namespace rdmashim {
namespace {

// The real services and threads. No node could be opened, so it gives the session its file.
[[noreturn]] void ServeOnNull(int listener, int fd) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  broker::Config config =
      broker::Configure(policy::LoadPolicy(policy::PolicySources()).value(), {}).value();
  broker::Sandbox sandbox("bench", std::move(config), std::nullopt, Json::object(), {}, {});
  broker::Resources& resources = sandbox.resources();
  if (!Serve(sandbox.base(), std::make_shared<const broker::Listener>(UniqueFd(listener)), [] {}))
    _exit(1);
  while (resources.sessions.All().empty()) std::this_thread::yield();
  resources.sessions.All()[0]->Put(
      fd,
      {std::make_shared<broker::VerbsFile>(UniqueFd(dup(fd)), grant::GrantedDevice(),
                                           *verbs::FindVendor(RDMA_DRIVER_MLX5), resources.ledger),
       std::make_shared<broker::CmFile>(UniqueFd(dup(fd)), resources.loop)});
  while (true) resources.loop.Step();
}

// The kernel's ENOTTY shows that it has run.
bool QueryQp(const shim::DeviceFd& device) {
  const ib_uverbs_query_qp command{};
  ib_uverbs_query_qp_resp response{};
  auto request = verbs::Builder::Legacy(RDMA_DRIVER_MLX5, IB_USER_VERBS_CMD_QUERY_QP);
  request.In(UVERBS_ATTR_CORE_IN, verbs::BytesOf(command)).Out(UVERBS_ATTR_CORE_OUT, response);
  return shim::VerbsIoctl(device, &request) == -ENOTTY;
}

bool ResolveRoute(const shim::DeviceFd& device) {
  const struct {
    rdma_ucm_cmd_hdr header;
    rdma_ucm_resolve_route command;
  } message = {{RDMA_USER_CM_CMD_RESOLVE_ROUTE, sizeof message.command, 0}, {}};
  return shim::CmWrite(device, &message, sizeof message) == 0;
}

void InBroker(benchmark::State& state, bool (*command)(const shim::DeviceFd&), bool on_one_core) {
  if (confine::IsConfined()) return state.SkipWithError("run this outside a sandbox");
  InChild(state, [=] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    if (on_one_core) sched_setaffinity(0, sizeof one, &one);
    shim::DeviceFd device = {nullptr, open("/dev/null", O_WRONLY), {1, RDMA_DRIVER_MLX5}};
    const int listener = InstallTrivialFilter(SCMP_ACT_NOTIFY, protocol::kCallRequest);
    if (fork() == 0) ServeOnNull(listener, device.fd);
    close(listener);
    if (shim::Process::Attach(device.process) != 0) _exit(1);
    for (int attempt = 0; attempt < 1000 && !command(device); ++attempt) usleep(1000);
    return [=] {
      fcntl(device.fd, F_GETSIG);  // as the wrapper does
      if (!command(device)) _exit(1);
    };
  });
}
BENCHMARK_CAPTURE(InBroker, verbs, QueryQp, false)->UseManualTime();
BENCHMARK_CAPTURE(InBroker, rdma_cm, ResolveRoute, false)->UseManualTime();
BENCHMARK_CAPTURE(InBroker, one_core, QueryQp, true)->UseManualTime();

}  // namespace
}  // namespace rdmashim
