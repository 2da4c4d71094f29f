#include "agent/service/command_line.h"

#include <malloc.h>
#include <sys/resource.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "agent/link/keys.h"
#include "agent/service/serve.h"
#include "base/failure.h"
#include "base/printable.h"
#include "base/status_macros.h"

namespace rdmashim::agent {
namespace {

void PrepareProcess() {
  SetLogLevel(LogLevel::kInfo);
  // As a container's first process, it would otherwise ignore this.
  std::ignore = signal(SIGTERM, [](int /*signal*/) { _exit(128 + SIGTERM); });
  // Not to the hard limit, as some programs that it runs close each fd up to theirs.
  constexpr rlim_t kFds = 1 << 17;
  if (rlimit fds{}; getrlimit(RLIMIT_NOFILE, &fds) == 0) {
    fds.rlim_cur = std::min(fds.rlim_max, kFds);
    setrlimit(RLIMIT_NOFILE, &fds);
  }
  // Or the memory of a burst of threads, and of one large answer, would stay for good.
  mallopt(M_ARENA_MAX, 2);
  mallopt(M_MMAP_THRESHOLD, 256 << 10);
}

absl::Status MakeKey(const std::string& path) {
  RETURN_IF_ERROR(MakeKeyFile(path));
  std::cout << "Made " << Printable(path) << ". Give every node this file, as "
            << control::kAgentKeyPath << " with mode 600.\n";
  return absl::OkStatus();
}

void AddServeOptions(CLI::App& app, ServeSettings& settings) {
  app.add_option("--listen", settings.listen, "This node's NodeAddr; the port is 9478 unless given")
      ->type_name("ADDRESS[:PORT]")
      ->envname("RDMASHIM_AGENT_LISTEN")
      ->required();
  app.add_option("--metrics", settings.metrics, "Serve /metrics; the port is 9477 unless given")
      ->type_name("ADDRESS[:PORT]")
      ->envname("RDMASHIM_AGENT_METRICS");
}

}  // namespace

int RunAgent(int argc, char** argv,
             const std::function<void(CLI::App& app, const AddCommand& add)>& add_more) try {
  PrepareProcess();
  CLI::App app("rdmashim's agent, of which each node of a cluster runs one", "rdmashim-agent");
  app.require_subcommand(1);
  app.set_version_flag("--version", "rdmashim-agent " RDMASHIM_VERSION);
  absl::Status status;
  const AddCommand add = [&](const char* name, const char* what, auto run) {
    return app.add_subcommand(name, what)->callback([&, run = std::move(run)] { status = run(); });
  };
  std::string key_file = control::kAgentKeyPath;
  add("key", "Make the site's key", [&] { return MakeKey(key_file); })
      ->add_option("FILE", key_file, "Where to put it")
      ->capture_default_str();
  ServeSettings settings;
  AddServeOptions(*add("serve", "Be this Slurm node's agent", [&] { return Serve(settings); }),
                  settings);
  if (add_more) add_more(app, add);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kFailureStatus;
  }
  return status.ok() ? 0 : Fail(status);
} catch (const std::exception& error) {
  return Fail(std::string_view(error.what()));
}

}  // namespace rdmashim::agent
