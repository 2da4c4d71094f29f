#include "agent/service/serve.h"

#include "agent/relay/callers.h"
#include "agent/relay/orders.h"
#include "agent/relay/slurm_targets.h"
#include "agent/service/memory.h"
#include "agent/service/metrics.h"
#include "agent/service/site_links.h"
#include "agent/slurm/slurm_directory.h"
#include "base/files.h"
#include "base/status_macros.h"

namespace rdmashim::agent {
namespace {

// The command of this build, if it stands beside the agent.
std::string OwnCommand() {
  const std::string beside = ParentOf(Canonical("/proc/self/exe")) + "/rdmashim";
  return Exists(beside) ? beside : "rdmashim";
}

}  // namespace

absl::Status Serve(const ServeSettings& settings) {
  IoLoop loop;
  KeepGivingMemoryBack(loop);
  ASSIGN_OR_RETURN(const std::unique_ptr<TlsLinks> links,
                   ListenWithKeyFile(loop, settings.listen, settings.key_file));
  ASSIGN_OR_RETURN(const Endpoint own_endpoint, ParseEndpoint(links->endpoint(), 0));
  const std::unique_ptr<Directory> directory = MakeSlurmDirectory(loop, own_endpoint.port);
  ASSIGN_OR_RETURN(const std::unique_ptr<Peering> peering,
                   Peering::Start(loop, *links, *directory));
  std::unique_ptr<PageServer> pages;
  if (!settings.metrics.empty()) {
    ASSIGN_OR_RETURN(const Endpoint endpoint, ParseEndpoint(settings.metrics, kMetricsPort));
    const auto own = [&] { return AgentMetrics(links.get(), peering.get()); };
    ASSIGN_OR_RETURN(pages,
                     PageServer::Listen(loop, endpoint,
                                        {{"/ready", [](const auto& answer) { answer(""); }},
                                         {"/metrics", MetricsPage(loop, OwnCommand(), own)}}));
  }
  ServeOrders(loop, *links, OwnCommand());
  RETURN_IF_ERROR(ServeCallers({loop, *links, SlurmTargets(links->endpoint())}));
  loop.Run();
  return absl::OkStatus();
}

}  // namespace rdmashim::agent
