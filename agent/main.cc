// rdmashim-agent as the Helm chart runs it. docs/kubernetes.md says what it does. It is a program
// of its own, so that TLS and the cluster's tokens stay out of the brokers.

#include <openssl/ssl.h>
#include <sched.h>
#include <sys/stat.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <fstream>
#include <future>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "agent/https/api_client.h"
#include "agent/https/commands_server.h"
#include "agent/https/offloaded_api.h"
#include "agent/https/servers.h"
#include "agent/kubernetes/keeper.h"
#include "agent/kubernetes/uninstall.h"
#include "agent/leases/lease_directory.h"
#include "agent/node/builds.h"
#include "agent/relay/callers.h"
#include "agent/relay/kubernetes_targets.h"
#include "agent/relay/orders.h"
#include "agent/service/command_line.h"
#include "agent/service/memory.h"
#include "agent/service/metrics.h"
#include "agent/service/site_links.h"
#include "base/exec.h"
#include "base/failure.h"
#include "base/files.h"
#include "base/status_macros.h"

namespace rdmashim::agent {
namespace {

constexpr const char* kHomeVariable = "RDMASHIM_INSTALL_DIR";
constexpr const char* kBuildInImage = "/usr/lib/rdmashim";

struct Options {
  std::string api_host;
  int api_port = 443;
  std::string account = "/var/run/secrets/kubernetes.io/serviceaccount";

  Place place;
  NodeSettings node;
  std::string address = "127.0.0.1";
  int port = 0;
  bool metrics = false;
  std::string listen;
  std::string key_file;
  std::string certificate;
  int agents_port = kLinkPort;
  int seconds = 240;
};

// From here on, paths and programs are the node's, for this thread and those that it starts.
absl::Status EnterNode() {
  // Or it would read the node's configuration, and load the node's modules.
  OPENSSL_init_ssl(OPENSSL_INIT_LOAD_CONFIG, nullptr);
  const UniqueFd init(syscall(SYS_pidfd_open, 1, 0));
  if (getpid() == 1 || unshare(CLONE_FS) != 0 ||
      setns(init.get(), CLONE_NEWNS | CLONE_NEWCGROUP) != 0)
    return absl::PermissionDeniedError("cannot enter the node; run this privileged, with hostPID");
  umask(022);
  // Or `rdmashim` would take itself to be in a container.
  unsetenv("KUBERNETES_SERVICE_HOST");
  setenv("PATH",
         "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/run/current-system/sw/bin",
         1);
  return absl::OkStatus();
}

// /ready for the kubelet, and /metrics if that is asked for.
absl::StatusOr<std::unique_ptr<PageServer>> ServePages(IoLoop& loop, const Options& options,
                                                       const Keeper& keeper,
                                                       Pages::mapped_type metrics) {
  Pages pages = {{"/ready", [&keeper](const Done<std::string>& answer) {
                    keeper.is_healthy ? answer("") : answer(absl::UnavailableError(""));
                  }}};
  if (options.metrics) pages["/metrics"] = std::move(metrics);
  auto server =
      PageServer::Listen(loop, {options.address, static_cast<uint16_t>(options.port)}, pages);
  if (server.ok()) return server;
  return absl::UnavailableError(absl::StrCat(server.status().message(), " in agent.port"));
}

// They would be the last trace on a node that has been restored. If rdmashim is wanted again after
// all, the kubelet starts another agent, which makes them anew.
void RemoveSocketsAtTheEnd(bool is_in_use) {
  const std::string folder = ParentOf(std::string(control::kAgentSocket));
  static bool has_removed = false;
  if (is_in_use && has_removed) _exit(0);
  has_removed = !is_in_use;
  std::error_code ignored;
  if (has_removed) std::filesystem::remove_all(folder, ignored);
}

// It needs no orderly end: each change is recorded first, and the node stays as it is meanwhile.
absl::Status KeepNode(Options options) {
  const std::string account = Canonical(options.account);
  RETURN_IF_ERROR(EnterNode());
  const std::string container = "/proc/self/root";  // that of the first thread
  options.node.build = container + kBuildInImage;
  if (options.node.engine_socket.empty())
    options.node.engine_socket = engines::SocketOfMonitor(absl::StrCat("/proc/", getppid()));
  ASSIGN_OR_RETURN(Changes changes, Changes::Open(options.node.home));
  Node node(options.node, std::move(changes));
  ApiClient api(options.api_host, options.api_port, container + account);
  Keeper keeper(api, options.place, node);

  // What is made here is for the loop's thread alone, once that runs.
  IoLoop loop;
  KeepGivingMemoryBack(loop);
  std::unique_ptr<TlsLinks> links;
  OffloadedApi loops_api(loop, api);
  std::unique_ptr<LeaseDirectory> directory;
  std::unique_ptr<Peering> peering;
  if (!options.listen.empty()) {
    ASSIGN_OR_RETURN(links, ListenWithKeyFile(loop, options.listen, container + options.key_file));
    directory = LeaseDirectory::Make(loop, loops_api,
                                     {options.place.node, links->endpoint(), options.place.space});
    directory->SetNeeded(node.ClaimsAddresses());
    keeper.claims_changed = [&](bool claims) {
      loop.Post([&directory, claims] { directory->SetNeeded(claims); });
    };
    keeper.in_use = RemoveSocketsAtTheEnd;
    ASSIGN_OR_RETURN(peering, Peering::Start(loop, *links, *directory));
  }
  const auto counts = [&] { return AgentMetrics(links.get(), peering.get()); };
  ASSIGN_OR_RETURN(const std::unique_ptr<PageServer> pages,
                   ServePages(loop, options, keeper, MetricsPage(loop, node.Command(), counts)));
  if (links) {
    ASSIGN_OR_RETURN(const Endpoint own, ParseEndpoint(links->endpoint(), kLinkPort));
    ServeOrders(loop, *links, node.Command());
    RETURN_IF_ERROR(ServeCallers({loop, *links, KubernetesTargets(api, own.port)}));
  }

  const std::jthread loops_thread([&] { loop.Run(); });
  const std::jthread classes(
      [&] { api.Watch(kRuntimeClasses, kObjectName, [&] { keeper.class_changed = true; }); });
  const std::jthread config_maps([&] {
    api.Watch(keeper.ConfigMaps(), options.place.config_map,
              [&] { keeper.config_map_changed = true; });
  });
  for (;; absl::SleepFor(absl::Seconds(1))) keeper.Step(absl::Now());
}

// The first thread stays in the container. Its mounts would otherwise go, with the token, and
// `kubectl exec` would land on the node.
absl::Status KeepNodeOnThread(const Options& options) {
  return std::async(std::launch::async, KeepNode, options).get();
}

absl::Status RelayForKubectl(const Options& options) {
  ApiClient api(options.api_host, options.api_port, options.account);
  IoLoop loop;
  // It only calls, so it listens where no agent can reach it.
  ASSIGN_OR_RETURN(const std::unique_ptr<TlsLinks> links,
                   ListenWithKeyFile(loop, "127.0.0.1:0", options.key_file));
  const std::jthread loops_thread([&] { loop.Run(); });
  const absl::Cleanup stop = [&] { loop.Stop(); };
  const FanOut fan_out(loop, *links, KubernetesTargets(api, options.agents_port),
                       kLongestBehindApiServer);
  return ServeCommands(api, fan_out, options.port, options.certificate);
}

absl::Status PrintLog() {
  RETURN_IF_ERROR(EnterNode());
  const std::string log =
      LogOfCeiling(ReadWholeFile(NodeSettings().site + "/policy.toml").value_or(""));
  if (log.empty()) return absl::NotFoundError("the ceiling's audit.file names no file; set it");
  for (const std::string& path : FilesOfLog(log)) {
    std::ifstream file(path);
    if (!file) return absl::ErrnoToStatus(errno, "cannot read " + path);
    // A broker may be in the middle of the last line.
    for (std::string line; std::getline(file, line) && !file.eof();) std::cout << line << '\n';
  }
  return std::cout.flush() ? absl::OkStatus() : absl::DataLossError("cannot print the log");
}

// In the image, `rdmashim` is a link to this program, so that `kubectl exec` runs the node's.
int RunCommand(std::vector<std::string> words) {
  if (const absl::Status status = EnterNode(); !status.ok()) return Fail(status);
  const char* const home = getenv(kHomeVariable);
  words[0] = InCurrentBuild(home == nullptr ? NodeSettings().home : home, "rdmashim");
  return Exec(words);
}

void AddNodeOptions(CLI::App& app, Options& options) {
  NodeSettings& node = options.node;
  app.add_option("--node", options.place.node, "This node's name")->required();
  app.add_option("--namespace", options.place.space, "This pod's namespace")->required();
  app.add_option("--pod", options.place.pod, "This pod's name")->required();
  app.add_option("--config-map", options.place.config_map, "The one with the policies");
  app.add_option("--address", options.address, "Where to serve /ready and /metrics");
  app.add_option("--port", options.port, "Likewise")->required();
  app.add_flag("--metrics", options.metrics, "Serve /metrics");
  CLI::Option* const key =
      app.add_option("--key", options.key_file, "The site's, in this container");
  app.add_option("--listen", options.listen, "This node's address, for the other agents")
      ->needs(key);
  app.add_option("--log-size", node.most_log_bytes, "At which the audit log is rotated")
      ->transform(CLI::AsSizeValue(false));
  app.add_option("--logs-kept", node.logs_kept, "How many rotated logs are kept")
      ->check(CLI::PositiveNumber);
  app.add_option("--configure-engine", node.configures_engine, "Add the handler, and restart it");
  app.add_option("--engine-socket", node.engine_socket, "If not that of this pod's engine");
  app.add_option("--engine-config", node.engine_config, "If not the one on its command line");
  app.add_option("--engine-unit", node.engine_unit, "If not the one that it runs in");
  app.add_option("--engine-handler", node.model_handler, "The one to copy, if not the default");
}

void AddCommands(Options& options, CLI::App& app, const AddCommand& add) {
  app.add_option("--api-host", options.api_host)->envname("KUBERNETES_SERVICE_HOST");
  app.add_option("--api-port", options.api_port)->envname("KUBERNETES_SERVICE_PORT");
  app.add_option("--install-dir", options.node.home)->envname(kHomeVariable);
  AddNodeOptions(*add("node", "Keep this node as the cluster wants it",
                      [&] { return KeepNodeOnThread(options); }),
                 options);
  CLI::App* const admission = add("admission", "Serve the admission webhooks", [&] {
    return ServeAdmission(options.port, options.certificate);
  });
  CLI::App* const commands = add("commands", "Serve the API behind `kubectl rdmashim`",
                                 [&] { return RelayForKubectl(options); });
  commands->add_option("--key", options.key_file, "The site's")->required();
  commands->add_option("--agents-port", options.agents_port, "On which each agent listens");
  for (CLI::App* server : {admission, commands}) {
    server->add_option("--port", options.port)->required();
    server->add_option("--certificate", options.certificate, "The folder with tls.crt and tls.key")
        ->required();
  }
  CLI::App* const uninstall = add("uninstall", "Have every agent restore its node", [&] {
    ApiClient api(options.api_host, options.api_port, options.account);
    return UninstallFromCluster(api, options.place.space, absl::Seconds(options.seconds));
  });
  uninstall->add_option("--namespace", options.place.space, "The release's")->required();
  uninstall->add_option("--seconds", options.seconds, "How long to wait for them");
  add("log", "Print this node's audit log, with its rotated files", PrintLog);
}

}  // namespace
}  // namespace rdmashim::agent

int main(int argc, char** argv) {
  using namespace rdmashim::agent;
  if (rdmashim::BaseName(argv[0]) == "rdmashim") return RunCommand({argv, argv + argc});
  Options options;
  return RunAgent(argc, argv, std::bind_front(AddCommands, std::ref(options)));
}
