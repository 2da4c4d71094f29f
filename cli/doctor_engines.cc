// The checks of `rdmashim doctor` on a node where an operator imposes sandboxes.
#include <glob.h>

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/exec.h"
#include "base/files.h"
#include "base/json.h"
#include "base/path.h"
#include "cli/findings.h"
#include "confine/device_program.h"
#include "oci/runtime_line.h"
#include "policy/hosts.h"
#include "policy/policy_file.h"
#include "policy/toml.h"

namespace rdmashim::cli {
namespace {

using Strings = std::vector<std::string>;

Strings Matching(const std::string& pattern) {
  glob_t found{};
  glob(pattern.c_str(), 0, nullptr, &found);
  Strings paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

// The words of each line that has any, without comments.
std::vector<Strings> LinesOf(const std::string& path) {
  std::vector<Strings> lines;
  const std::string text = ReadWholeFile(path).value_or("");
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    lines.push_back(absl::StrSplit(line.substr(0, line.find('#')), absl::ByAnyChar(" \t\r"),
                                   absl::SkipEmpty()));
  }
  std::erase(lines, Strings());
  return lines;
}

void CheckSiteFiles(Findings& findings) {
  const size_t before = findings.all.size();
  Strings files = Matching("/etc/rdmashim/policies/*.toml");
  for (const std::string& path : Matching(absl::StrCat(policy::kTenantFolder, "/*"))) {
    const bool is_kind = std::ranges::count(policy::kTenantKinds, BaseName(path)) != 0;
    for (const std::string& file : is_kind ? Matching(path + "/*") : Strings{path}) {
      if (is_kind && file.ends_with(".toml")) {
        files.push_back(file);
        continue;
      }
      findings.all.push_back({"site_files", State::kWarn, file + " binds no tenant",
                              absl::StrCat("name it KIND/NAME.toml, where KIND is one of ",
                                           absl::StrJoin(policy::kTenantKinds, ", "))});
    }
  }
  // A bad ceiling has a finding of its own.
  if (!policy::LoadPolicy({}).ok()) return;
  std::vector<absl::Status> results = {
      Exists(policy::kHostsPath) ? policy::HostNames::Read().status() : absl::OkStatus()};
  for (const std::string& file : files)
    results.push_back(policy::LoadPolicy({.job = file}).status());
  for (const absl::Status& status : results) {
    if (status.ok()) continue;
    findings.all.push_back({"site_files", State::kFail, std::string(status.message()),
                            "edit it; until then the jobs that it binds do not start"});
  }
  if (!files.empty() && findings.all.size() == before) {
    findings.Holds("site_files", absl::StrCat("all ", files.size(),
                                              " named policies and tenants' files are valid"));
  }
}

bool IsWrapper(const std::string& path) { return BaseName(path) == "rdmashim-runtime"; }

void CheckDocker(Findings& findings) {
  constexpr const char* kPath = "/etc/docker/daemon.json";
  if (!Exists(kPath) && !Exists("/run/docker.sock")) return;
  const auto config = Json::parse(ReadWholeFile(kPath).value_or("{}"), nullptr, false);
  Strings ours;
  std::string usual;
  try {
    usual = config.value("default-runtime", "runc");
    const Json runtimes = config.value("runtimes", Json::object());
    for (const auto& [name, runtime] : runtimes.items()) {
      if (IsWrapper(runtime.value("path", ""))) ours.push_back(name);
    }
  } catch (const Json::exception&) {
    ours.clear();  // dockerd would not start with it either
  }
  findings.Add(std::ranges::count(ours, usual) != 0,
               absl::StrCat("the default runtime, ", usual, ", confines containers"),
               ours.empty()
                   ? Finding{"docker", State::kWarn, "every container runs unconfined",
                             absl::StrCat("merge examples/containers/daemon.json into ", kPath)}
                   : Finding{"docker", State::kWarn,
                             absl::StrCat("a container runs unconfined without --runtime=",
                                          absl::StrJoin(ours, " or ")),
                             absl::StrCat("set default-runtime in ", kPath)});
}

void CheckContainerd(Findings& findings) {
  constexpr const char* kPath = "/etc/containerd/config.toml";
  if (!Exists("/var/lib/kubelet")) return;
  Strings ours;
  Strings others;
  // containerd's own dump has its imports and its defaults.
  const std::string dumped = OutputOf({"containerd", "config", "dump"});
  const toml::parse_result config =
      toml::parse(dumped.empty() ? ReadWholeFile(kPath).value_or("") : dumped);
  for (const char* plugin : {"io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"}) {
    const toml::table* const runtimes =
        config["plugins"][plugin]["containerd"]["runtimes"].as_table();
    if (runtimes == nullptr) continue;
    for (const auto& [name, runtime] : *runtimes) {
      (IsWrapper(runtime.at_path("options.BinaryName").value_or(std::string())) ? ours : others)
          .emplace_back(name.str());
    }
  }
  findings.Add(!ours.empty(),
               absl::StrCat("the handler ", absl::StrJoin(ours, " or "), " confines pods"),
               {"containerd", State::kWarn, "every pod runs unconfined",
                absl::StrCat("apply examples/kubernetes/install.yaml, or merge "
                             "examples/containers/containerd.toml into ",
                             kPath)});
  if (ours.empty() || others.empty()) return;
  findings.all.push_back(
      {"admission", State::kWarn,
       absl::StrCat("a pod with the handler ", absl::StrJoin(others, " or "),
                    " runs unconfined, unless the cluster refuses it"),
       "see that `kubectl get validatingadmissionpolicybinding rdmashim` finds it"});
}

void CheckRealRuntime(Findings& findings) {
  if (const absl::Status status = oci::CheckRuntimeSetting(); !status.ok())
    return findings.Add(status, "", "real_runtime", State::kFail);
  const std::string runtime = oci::RealRuntime();
  if (oci::IsPlainRuntime(runtime)) return;
  findings.all.push_back(
      {"real_runtime", State::kWarn,
       absl::StrCat("containers that ask for GPUs are refused, as ", runtime,
                    " could add them unseen"),
       "name runc in /etc/rdmashim/runtime, and have NVIDIA's runtime call rdmashim-runtime"});
}

// The lines of plugstack.conf and of the files that it includes, in order. Slurm follows includes
// to any depth, but sites have one level.
std::vector<Strings> PluginLines(const std::string& path) {
  std::vector<Strings> lines;
  for (const Strings& words : LinesOf(path)) {
    lines.push_back(words);
    if (words.size() < 2 || words[0] != "include") continue;
    for (const std::string& file :
         Matching(words[1][0] == '/' ? words[1] : absl::StrCat(ParentOf(path), "/", words[1]))) {
      std::ranges::copy(LinesOf(file), std::back_inserter(lines));
    }
  }
  std::erase_if(lines, [](const Strings& words) { return words.size() < 2; });
  return lines;
}

bool IsOurPlugin(const Strings& words) { return BaseName(words[1]) == "spank_rdmashim.so"; }

// Returns whether the plug-in is required.
bool CheckPlugin(const std::string& path, Findings& findings) {
  const std::vector<Strings> lines = PluginLines(path);
  const auto ours = std::ranges::find_if(
      lines, [](const Strings& words) { return words[0] == "required" && IsOurPlugin(words); });
  if (ours == lines.end()) {
    findings.all.push_back({"slurm", State::kWarn, "every job runs unconfined",
                            "add examples/slurm/plugstack.conf to " + path});
    return false;
  }
  findings.Add(ours->size() == 2, "the plug-in confines every task",
               {"slurm", State::kFail, "the plug-in takes no arguments, so no task starts",
                "remove them from " + path});
  if (std::any_of(ours, lines.end(),
                  [](const Strings& words) { return BaseName(words[1]) == "spank_pyxis.so"; })) {
    findings.all.push_back({"slurm_pyxis", State::kWarn,
                            "pyxis runs a user's code that can use a device fd which it is sent",
                            "list the plug-in after pyxis in " + path});
  }
  return true;
}

void CheckPam(const char* name, const std::string& path, const char* what, Findings& findings) {
  if (!Exists(path)) return;
  const std::vector<Strings> lines = LinesOf(path);
  const auto ours = std::ranges::find_if(lines, [](const Strings& words) {
    return words.size() >= 3 && words[0] == "session" && words[1] == "required" &&
           BaseName(words[2]) == "pam_rdmashim.so";
  });
  if (ours == lines.end()) {
    findings.all.push_back({name, State::kWarn, absl::StrCat(what, " run unconfined"),
                            "add examples/slurm/pam.conf to " + path});
    return;
  }
  findings.Add(
      ours->size() == 3, absl::StrCat(what, " are confined"),
      {name, State::kFail, absl::StrCat("the module takes no arguments, so ", what, " are refused"),
       "remove them from " + path});
}

// A word that a line of `scontrol show config` must have, and the consequence if it does not.
struct SlurmSetting {
  const char* key;
  const char* word;
  const char* otherwise;
};
constexpr auto kSlurmSettings = std::to_array<SlurmSetting>({
    {"ProctrackType", "proctrack/cgroup", "no task starts"},
    {"PrologFlags", "Contain", "no task starts"},
    {"TaskPlugin", "cgroup", "every job has every device that its layers allow"},
    {"ConstrainDevices", "yes", "every job has every device that its layers allow"},
    {"AccountingStorageEnforce", "associations",
     "a user may name any account, and so escape an account's file"},
    {"AccountingStorageEnforce", "qos", "a user may name any QOS, and so escape a QOS's file"},
});

void CheckSlurm(Findings& findings) {
  constexpr auto kSigns =
      std::to_array({"/run/slurmd.pid", "/usr/sbin/slurmd", "/usr/local/sbin/slurmd"});
  if (std::ranges::none_of(kSigns, Exists)) return;
  std::map<std::string, std::string> config;
  const std::string text = OutputOf({"scontrol", "show", "config"});
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const std::pair<absl::string_view, absl::string_view> parts =
        absl::StrSplit(line, absl::MaxSplits('=', 1));
    config.emplace(absl::StripAsciiWhitespace(parts.first),
                   absl::StripAsciiWhitespace(parts.second));
  }
  if (text.empty()) {
    findings.all.push_back({"slurm", State::kWarn, "its set-up cannot be checked",
                            "see why `scontrol show config` fails"});
    const bool has_plugin =
        std::ranges::any_of(PluginLines("/etc/slurm/plugstack.conf"), IsOurPlugin);
    return CheckGuard(has_plugin || Exists(confine::kWatcherCgroup), findings);
  }
  const std::string& named = config["PlugStackConfig"];
  const std::string stack =
      named.starts_with("/") ? named : ParentOf(config["SLURM_CONF"]) + "/plugstack.conf";
  CheckGuard(CheckPlugin(stack, findings), findings);
  for (const auto& [key, word, otherwise] : kSlurmSettings) {
    if (absl::StrContains(config[key], word)) continue;
    findings.all.push_back(
        {"slurm_settings", State::kWarn, otherwise, absl::StrCat("put ", word, " in ", key)});
  }
  CheckPam("slurm_logins", "/etc/pam.d/sshd", "logins", findings);
  CheckPam("slurm_login_files", Exists("/etc/pam.d/su-l") ? "/etc/pam.d/su-l" : "/etc/pam.d/su",
           "the login files that `sbatch --export=NONE` reads", findings);
  CheckPam("slurm_cron", Exists("/etc/pam.d/crond") ? "/etc/pam.d/crond" : "/etc/pam.d/cron",
           "cron jobs", findings);
  CheckPam("slurm_at", "/etc/pam.d/atd", "at jobs", findings);
  CheckPam(
      "slurm_user_units",
      Exists("/etc/pam.d/systemd-user") ? "/etc/pam.d/systemd-user" : "/usr/lib/pam.d/systemd-user",
      "users' systemd units", findings);
}

}  // namespace

void CheckEngines(Findings& findings) {
  for (const auto check :
       {CheckSiteFiles, CheckDocker, CheckContainerd, CheckRealRuntime, CheckSlurm})
    check(findings);
}

}  // namespace rdmashim::cli
