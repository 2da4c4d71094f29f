// The rdmashim command.
#include <CLI/CLI.hpp>
#include <cstdlib>

#include "broker/daemon.h"
#include "broker/log.h"
#include "cli/failure.h"
#include "cli/reports.h"
#include "cli/run.h"
#include "policy/values.h"
#include "sandbox/enter.h"

namespace rdmashim::cli {
namespace {

// An unset shell variable must not quietly select the default policy, or no log.
std::string RefuseEmpty(const std::string& path) { return path.empty() ? "name a file" : ""; }

std::string NormaliseGpu(const std::string& text) {
  const absl::StatusOr<std::string> gpu = policy::ParseGpu(text);
  if (!gpu.ok()) throw CLI::ValidationError("it takes " + std::string(gpu.status().message()));
  return *gpu;
}

CLI::Option* AddFile(CLI::App& app, const char* name, std::string& path, const char* help) {
  return app.add_option(name, path, help)->type_name("FILE")->check(RefuseEmpty);
}

void AddSandboxOptions(CLI::App& app, broker::Options& options) {
  AddFile(app, "--policy", options.policy, "The policy file; by default $RDMASHIM_POLICY, if set");
  app.add_option("--device", options.devices,
                 "Grant only this device, if the policy does; a name, glob or PCI address")
      ->type_name("NAME")
      ->allow_extra_args(false);
  app.add_option("--gpu", options.gpus,
                 "Grant only this GPU, if the policy does; an index, UUID or PCI address")
      ->type_name("ID")
      ->allow_extra_args(false)
      ->transform(NormaliseGpu);
}

void AddCommand(CLI::App& app, std::vector<std::string>& command) {
  app.add_option("command", command, "The command and its arguments, after --")->required();
  app.positionals_at_end();
}

CLI::Option* AddOutput(CLI::App& app, const char* name, Output& output, Output chosen,
                       const char* help) {
  return app.add_flag_callback(
      name, [&output, chosen] { output = chosen; }, help);
}

int Main(int argc, char** argv) {
  const std::optional<protocol::LogLevel> level = protocol::ParseLogLevel(getenv("RDMASHIM_LOG"));
  if (!level) return Fail(protocol::kBadLogLevel);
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
  AddCommand(run, command);

  CLI::App& check = *app.add_subcommand("check", "Validate a policy, and show what it grants here");
  std::string file;
  std::string against;
  Output output = Output::kText;
  AddFile(check, "policy", file, "The policy file")->required();
  AddFile(check, "--against", against, "Show what it would have refused of this audit log");
  AddOutput(check, "--json", output, Output::kJson, "Print JSON");

  CLI::App& learn =
      *app.add_subcommand("learn", "Run a command, and write the tightest policy for that run");
  AddFile(learn, "-o,--output", file, "Where to write the policy")->required();
  std::vector<std::string> accept;
  learn.add_option("--accept", accept, "Do without this guarantee, as the policy's accept does")
      ->type_name("NAME")
      ->allow_extra_args(false);
  AddCommand(learn, command);

  CLI::App& status =
      *app.add_subcommand("status", "Show live sandboxes, their use and their refusals");
  AddOutput(status, "--json", output, Output::kJson, "Print JSON")
      ->excludes(AddOutput(status, "--prometheus", output, Output::kPrometheus,
                           "Print Prometheus metrics"));

  CLI::App& topo =
      *app.add_subcommand("topo", "Draw the NUMA, PCI, GPU and NIC tree as a sandbox sees it");
  AddSandboxOptions(topo, options);
  std::string sysfs_root;
  AddFile(topo, "--sysfs-root", sysfs_root, "Read this capture instead of /sys")->type_name("DIR");
  AddOutput(topo, "--json", output, Output::kJson, "Print JSON");

  CLI::App& doctor = *app.add_subcommand("doctor", "Check this host, and say how to mend it");
  AddOutput(doctor, "--json", output, Output::kJson, "Print JSON");

  // What the shim and `run` start. It is no part of the interface.
  CLI::App& daemon = *app.add_subcommand("broker")->group("");
  AddSandboxOptions(daemon, options);
  daemon.add_option("--learn", options.learn);
  int channel = -1;
  daemon.add_option("channel", channel)->required();

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : protocol::kFailureStatus;
  }
  if (daemon) broker::RunDaemon(UniqueFd(channel), options);
  if (check) return Check(file, against, output);
  if (learn) return Learn(file, accept, command);
  if (status) return Status(output);
  if (doctor) return Doctor(output);
  // A sandbox has applied its own policy already, and the file may since have moved.
  if (topo && topo.count("--policy") == 0 && sandbox::IsConfined()) options.policy.clear();
  if (topo) return Topo(options, sysfs_root, output);
  return Run(options, command);
}

}  // namespace
}  // namespace rdmashim::cli

int main(int argc, char** argv) {
  try {
    return rdmashim::cli::Main(argc, argv);
  } catch (const std::exception& error) {
    return rdmashim::cli::Fail(std::string_view(error.what()));
  }
}
