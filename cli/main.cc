// The rdmashim command.
#include <CLI/CLI.hpp>
#include <cstdlib>

#include "broker/daemon.h"
#include "broker/log.h"
#include "cli/run.h"
#include "protocol/handshake.h"

namespace rdmashim::cli {
namespace {

void AddSandboxOptions(CLI::App& app, broker::Options& options) {
  app.add_option("--policy", options.policy, "The policy file; by default $RDMASHIM_POLICY, if set")
      ->type_name("FILE")
      // An unset shell variable must not quietly select the default policy.
      ->check([](const std::string& path) { return path.empty() ? "name a file" : ""; });
  app.add_option("--device", options.devices,
                 "Grant only this device, if the policy does; a name, glob or PCI address")
      ->type_name("NAME")
      ->allow_extra_args(false);
}

int Main(int argc, char** argv) {
  const std::optional<protocol::LogLevel> level = protocol::ParseLogLevel(getenv("RDMASHIM_LOG"));
  if (!level) {
    broker::Log(protocol::LogLevel::kError, protocol::kBadLogLevel);
    return protocol::kFailureStatus;
  }
  broker::SetLogLevel(*level);

  CLI::App app("RDMA for unmodified programs, under a policy that they cannot get round.",
               "rdmashim");
  app.set_version_flag("--version", "rdmashim " RDMASHIM_VERSION);
  app.require_subcommand(1);
  broker::Options options;
  if (const char* policy = getenv("RDMASHIM_POLICY")) options.policy = policy;

  CLI::App& run = *app.add_subcommand("run", "Confine and run a command");
  AddSandboxOptions(run, options);
  std::vector<std::string> command;
  run.add_option("command", command, "The command and its arguments, after --")->required();
  run.positionals_at_end();

  // What the shim and `run` start. It is no part of the interface.
  CLI::App& daemon = *app.add_subcommand("broker")->group("");
  AddSandboxOptions(daemon, options);
  int channel = -1;
  daemon.add_option("channel", channel)->required();

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : protocol::kFailureStatus;
  }
  if (daemon) broker::RunDaemon(UniqueFd(channel), options);
  return Run(options, command);
}

}  // namespace
}  // namespace rdmashim::cli

int main(int argc, char** argv) {
  try {
    return rdmashim::cli::Main(argc, argv);
  } catch (const std::exception& error) {
    rdmashim::broker::Log(rdmashim::protocol::LogLevel::kError, error.what());
    return rdmashim::protocol::kFailureStatus;
  }
}
