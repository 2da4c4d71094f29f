// The rdmashim command.
#include <CLI/CLI.hpp>
#include <cstdio>
#include <cstdlib>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/failure.h"
#include "base/log.h"
#include "broker/daemon.h"
#include "broker/session/gpu_helper.h"
#include "cli/change.h"
#include "cli/reports.h"
#include "cli/run.h"
#include "cli/selector.h"
#include "confine/enter.h"
#include "control/launch.h"
#include "policy/values.h"
#include "slurm/commands.h"
#include "slurm/guard.h"

namespace rdmashim::cli {
namespace {

// An unset shell variable must not quietly select the default policy, or no log.
std::function<std::string(const std::string&)> RefuseEmpty(const std::string& what) {
  return [what](const std::string& text) { return text.empty() ? "name " + what : ""; };
}

std::string NormaliseGpu(const std::string& text) {
  const absl::StatusOr<std::string> gpu = policy::ParseGpu(text);
  if (!gpu.ok()) throw CLI::ValidationError("it takes " + std::string(gpu.status().message()));
  return *gpu;
}

CLI::Option* AddFile(CLI::App& app, const char* name, std::string& path, const char* help) {
  return app.add_option(name, path, help)->type_name("FILE")->check(RefuseEmpty("a file"));
}

void AddSandboxOptions(CLI::App& app, LaunchOptions& options) {
  AddFile(app, "--policy", options.policy, "The policy file; by default $RDMASHIM_POLICY, if set");
  app.add_option("--device", options.narrowing.devices,
                 "Grant only this device, if the policy does; a name, glob or PCI address")
      ->type_name("NAME")
      ->allow_extra_args(false)
      ->check(RefuseEmpty("a device"));
  app.add_option("--gpu", options.narrowing.gpus,
                 "Grant only this GPU, if the policy does; an index, UUID or PCI address")
      ->type_name("ID")
      ->allow_extra_args(false)
      ->transform(NormaliseGpu);
}

void AddCommand(CLI::App& app, std::vector<std::string>& command) {
  app.add_option("command", command, "The command and its arguments, after --")->required();
  app.positionals_at_end();
}

CLI::Option* AddJson(CLI::App& app, Output& output) {
  return app.add_flag_callback(
      "--json", [&output] { output = Output::kJson; }, "Print JSON");
}

// What the subcommands take, between them.
struct Arguments {
  LaunchOptions options;
  std::vector<std::string> command;
  std::vector<std::string> accept;
  std::vector<std::string> tenants;
  std::string file;
  std::string against;
  std::string sysfs_root;
  std::string name;
  std::optional<std::string> sandbox;
  bool all = false;
  bool lift = false;
  control::ChangeRequest change;
  TopLayout layout;
  double rate_seconds = 0.25;
  double refresh_seconds = 2;
  Output output = Output::kText;
  int channel = -1;
};

CLI::Option* AddSandbox(CLI::App& app, Arguments& given) {
  return app.add_option("sandbox", given.sandbox, absl::StrCat("Which: ", kSelectorForms))
      ->type_name("SANDBOX")
      ->check(RefuseEmpty("a sandbox"));
}

void AddSubcommands(CLI::App& app, Arguments& given) {
  CLI::App& run = *app.add_subcommand("run", "Confine and run a command");
  AddSandboxOptions(run, given.options);
  AddCommand(run, given.command);

  CLI::App& check = *app.add_subcommand("check", "Validate a policy, and show what it grants here");
  CLI::Option_group& what = *check.add_option_group("What to check");
  AddFile(what, "policy", given.file, "The policy file");
  what.add_option("--tenant", given.tenants,
                  "Put it under this tenant's file, as in account/physics")
      ->type_name("KIND/NAME")
      ->allow_extra_args(false);
  what.require_option();
  AddFile(check, "--against", given.against, "Show what it would have refused of this audit log");
  AddJson(check, given.output);

  CLI::App& learn =
      *app.add_subcommand("learn", "Run a command, and write the tightest policy for that run");
  AddFile(learn, "-o,--output", given.file, "Where to write the policy; - is the standard output")
      ->required();
  learn
      .add_option("--accept", given.accept,
                  "Do without this guarantee, as the policy's accept does")
      ->type_name("NAME")
      ->allow_extra_args(false);
  AddCommand(learn, given.command);

  CLI::App& status =
      *app.add_subcommand("status", "Show live sandboxes, their use and their refusals");
  AddSandbox(status, given);
  CLI::Option* const json = AddJson(status, given.output);
  status
      .add_flag_callback(
          "--prometheus", [&given] { given.output = Output::kPrometheus; },
          "Print Prometheus metrics")
      ->excludes(json);

  CLI::App& topo =
      *app.add_subcommand("topo", "Draw the NUMA, PCI, GPU and NIC tree as a sandbox sees it");
  AddSandboxOptions(topo, given.options);
  AddFile(topo, "--sysfs-root", given.sysfs_root, "Read this capture instead of /sys")
      ->type_name("DIR");
  AddJson(topo, given.output);

  CLI::App& doctor = *app.add_subcommand("doctor", "Check this host, and say how to mend it");
  AddFile(doctor, "program", given.file, "Check too that this program loads the shim")
      ->type_name("PROGRAM");
  AddJson(doctor, given.output);

  CLI::App& addresses =
      *app.add_subcommand("addresses", "Print this node's line for /etc/rdmashim/hosts");
  addresses.add_option("--name", given.name, "The node's name; by default the short host name")
      ->type_name("NAME")
      ->check(RefuseEmpty("the node"));
  AddJson(addresses, given.output);

  app.add_subcommand("guard", "Keep a Slurm node's users from its devices outside their jobs")
      ->add_flag("--lift", given.lift, "Give the devices back, on a node that has no jobs");
}

void AddInterval(CLI::App& app, double& seconds, const char* help) {
  const auto check = [](const std::string& text) {
    double given = 0;
    const bool fits = absl::SimpleAtod(text, &given) && given >= 0.25 &&
                      1000 * given <= control::ConnectionsRequest::kLongestIntervalMs;
    return fits ? "" : "give a number of seconds from 0.25 to 60";
  };
  app.add_option("--interval", seconds, help)
      ->type_name("SECONDS")
      ->check(check)
      ->capture_default_str();
}

void AddChoice(CLI::App& app, const char* name, size_t& index,
               std::span<const std::string_view> words, const char* help) {
  const auto take = [&index, words](const std::string& word) {
    index = static_cast<size_t>(std::ranges::find(words, word) - words.begin());
  };
  app.add_option_function<std::string>(name, take, help)
      ->check(CLI::IsMember(std::vector<std::string>(words.begin(), words.end())));
}

void AddSubcommandsForRunningSandboxes(CLI::App& app, Arguments& given) {
  CLI::App& connections =
      *app.add_subcommand("connections", "List each QP with its peer and its traffic");
  AddSandbox(connections, given);
  AddInterval(connections, given.rate_seconds, "Measure the rates for this long");
  AddJson(connections, given.output);

  CLI::App& top = *app.add_subcommand("top", "Watch the traffic, by sandbox and by peer");
  AddChoice(top, "--by", given.layout.grouping, kTopGroupings, "What each line stands for");
  AddChoice(top, "--sort", given.layout.order, kTopOrders, "What the lines are sorted by");
  AddInterval(top, given.refresh_seconds, "Draw afresh this often, if that costs little");
  AddJson(top, given.output);

  CLI::App& apply =
      *app.add_subcommand("apply", "Change a running sandbox's policy, and cut what that refuses");
  CLI::Option* const sandbox = AddSandbox(apply, given);
  AddFile(apply, "policy", given.file,
          "The job's new policy; without it, only the site's files are read again");
  apply.add_flag("--all", given.all, "Read the site's files again in every sandbox")
      ->excludes(sandbox);
  apply.add_flag("--dry-run", given.change.dry_run, "Only list what would be cut");
  apply.add_flag("--keep", given.change.keep, "Cut no connection that exists");
  AddJson(apply, given.output);

  CLI::App& cut =
      *app.add_subcommand("cut", "End a sandbox's connections, and refuse new ones until uncut");
  cut.add_option("--reason", given.change.reason, "Show this to the job, in the log and in status")
      ->type_name("TEXT")
      ->check(RefuseEmpty("the reason"));
  for (CLI::App* one :
       {&cut, app.add_subcommand("uncut", "Let a sandbox that was cut connect again")}) {
    AddSandbox(*one, given)->required();
    one->add_option("--peer", given.change.peers,
                    "Only for this address, prefix, lid:N or host:NAME")
        ->type_name("ADDRESS")
        ->allow_extra_args(false);
    one->add_flag("--dry-run", given.change.dry_run, "Only say what would change");
    AddJson(*one, given.output);
  }
}

// These are no part of the interface.
void AddHiddenSubcommands(CLI::App& app, Arguments& given) {
  // What the shim and `run` start.
  CLI::App& daemon = *app.add_subcommand("broker")->group("");
  AddSandboxOptions(daemon, given.options);
  daemon.add_option("--learn", given.options.learn);
  daemon.add_option("channel", given.channel)->required();

  // What the Slurm plug-in runs.
  AddCommand(*app.add_subcommand("slurm")->group(""), given.command);
}

int Perform(const CLI::App& subcommand, Arguments& given) {
  const std::string& name = subcommand.get_name();
  const bool reads_variable = name == "run" || name == "topo" || name == "doctor";
  if (reads_variable && given.options.policy.empty() && getenv("RDMASHIM_POLICY") != nullptr)
    return Fail("RDMASHIM_POLICY is empty; name a policy file, or unset it for the default policy");
  if (const LaunchOptions& launch = given.options; name == "broker") {
    broker::RunDaemon(UniqueFd(given.channel),
                      {.sources = {.job = launch.policy, .learning = !launch.learn.empty()},
                       .narrowing = launch.narrowing,
                       .learn = launch.learn});
  }
  if (name == "check") return Check({given.file, given.tenants}, given.against, given.output);
  if (name == "learn") return Learn(given.file, given.accept, given.command);
  if (name == "status") return Status(given.sandbox, given.output);
  if (name == "connections") return Connections(given.sandbox, given.rate_seconds, given.output);
  if (name == "top") return Top(given.layout, given.refresh_seconds, given.output);
  const auto& events = control::ChangeRequest::kEvents;
  if (const auto* event = std::ranges::find(events, name); event != events.end()) {
    given.change.action = static_cast<control::ChangeRequest::Action>(event - events.begin());
    if (!given.sandbox && !given.all) return Fail("name a sandbox, or give --all");
    return Change(given.sandbox, given.file, given.change, given.output);
  }
  if (name == "addresses") return Addresses(given.name, given.output);
  if (name == "guard") return slurm::Guard(given.lift);
  if (name == "slurm") return slurm::Perform(given.command);
  if (name == "doctor") return Doctor(given.file, given.output);
  if (name == "topo") {
    // A sandbox has applied its own policy already, and the file may since have moved.
    if (subcommand.count("--policy") == 0 && confine::IsConfined()) given.options.policy.clear();
    return Topo(given.options, given.sysfs_root, given.output);
  }
  const bool anew = subcommand.count("--policy") != 0;
  return Run(given.options, anew ? control::Named::kAnew : control::Named::kMaybeInherited,
             given.command);
}

int Main(int argc, char** argv) {
  const std::optional<LogLevel> level = ParseLogLevel(getenv("RDMASHIM_LOG"));
  if (!level) return Fail(kBadLogLevel);
  SetLogLevel(*level);

  CLI::App app("RDMA for unmodified programs, under a policy that they cannot get round.",
               "rdmashim");
  app.set_version_flag("--version", "rdmashim " RDMASHIM_VERSION);
  app.require_subcommand(1);
  Arguments given;
  if (const char* policy = getenv("RDMASHIM_POLICY")) given.options.policy = policy;
  AddSubcommands(app, given);
  AddSubcommandsForRunningSandboxes(app, given);
  AddHiddenSubcommands(app, given);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kFailureStatus;
  }
  const int status = Perform(*app.get_subcommands().front(), given);
  if (std::cout.flush() && fflush(stdout) == 0 && ferror(stdout) == 0) return status;
  Fail("the output could not be written in full; check where it goes, and the room on that disk");
  // 125 would say that nothing has changed.
  const bool has_changed = std::ranges::any_of(
      control::ChangeRequest::kEvents, [&](const char* name) { return app.got_subcommand(name); });
  return has_changed ? std::max(status, 1) : kFailureStatus;
}

}  // namespace
}  // namespace rdmashim::cli

int main(int argc, char** argv) {
  if (argc == 1 && argv[0] == rdmashim::broker::kGpuHelperName) rdmashim::broker::RunGpuHelper();
  try {
    return rdmashim::cli::Main(argc, argv);
  } catch (const std::exception& error) {
    return rdmashim::Fail(std::string_view(error.what()));
  }
}
