// The checks of `rdmashim doctor` on Slurm's set-up.
#include <sys/statvfs.h>

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/capture.h"
#include "base/files.h"
#include "cli/findings.h"
#include "cli/shared_object.h"
#include "cli/slurm_files.h"
#include "confine/device_program.h"
#include "policy/hosts.h"
#include "policy/policy_file.h"
#include "slurm/guard.h"

namespace rdmashim::cli {
namespace {

constexpr absl::Duration kSlurmsPatience = absl::Minutes(1);

// A word that a setting must have, and the consequence if it does not.
struct SlurmSetting {
  const char* key;
  const char* word;
  const char* otherwise;
  bool stops_jobs = false;
};
constexpr auto kSlurmSettings = std::to_array<SlurmSetting>({
    {"ProctrackType", "proctrack/cgroup", "no task starts", true},
    {"PrologFlags", "Contain", "no task starts", true},
    {"PrEpPlugins", "script", "no job gets a broker", true},
    {"TaskPlugin", "cgroup", "every job has every device that its layers allow"},
    {"ConstrainDevices", "yes", "every job has every device that its layers allow"},
    {"AccountingStorageEnforce", "associations",
     "a user may name any account, and so escape an account's file"},
    {"AccountingStorageEnforce", "qos", "a user may name any QOS, and so escape a QOS's file"},
});

bool HasWord(const std::string& value, const char* word) {
  return absl::StrContains(absl::AsciiStrToLower(value), absl::AsciiStrToLower(word));
}

// What one of Slurm's commands prints, or nothing.
std::string AskSlurm(std::vector<std::string> command) {
  command[0] = SlurmProgram(command[0]);
  return command[0].empty() ? "" : Capture(command, kSlurmsPatience).Output().value_or("");
}

class SlurmChecks {
 public:
  explicit SlurmChecks(Findings& findings) : findings_(findings) {
    const std::vector<std::string> confs = SlurmConfs();
    conf_ = confs.empty() ? "/etc/slurm/slurm.conf" : confs[0];
    stack_ = PlugStack::Of(conf_);
    ours_ = Find("spank_rdmashim.so");
  }

  [[nodiscard]] bool has_plugin() const { return ours_ != stack_.plugins.end(); }

  // `program` is slurmd or srun, neither of which starts without a plug-in that is required.
  void CheckPlugin(const std::string& program) {
    if (!has_plugin()) {
      return findings_.Warn("slurm", "every job runs unconfined",
                            "add examples/slurm/plugstack.conf to " + stack_.files[0]);
    }
    const std::string path = PluginPath();
    if (const absl::Status status = CheckModule(path); !status.ok()) {
      return findings_.Fail(
          "slurm", absl::StrCat("the plug-in cannot confine a job: ", status.message()),
          "reinstall rdmashim, and give the plug-in's whole path in " + ours_->file);
    }
    // It prints "slurm 24.11.5", or Debian's "slurm-wlm 24.11.5".
    const std::string version = Capture({program, "-V"}).Output().value_or("");
    release_ = version.substr(version.find(' ') + 1, std::size("24.11") - 1);
    const uint32_t number = ExportedNumber(path, "plugin_version").value_or(0);
    const std::string built = absl::StrFormat("%d.%02d", number >> 16, number >> 8 & 0xff);
    if (!version.empty() && release_ != built) {
      return findings_.Fail("slurm",
                            absl::StrCat("the plug-in was built for Slurm ", built, ", so ",
                                         program, " of ", release_, " does not load it"),
                            "build rdmashim with this Slurm's headers, and install that");
    }
    if (ours_->words.size() != 2) {
      return findings_.Fail("slurm", "the plug-in takes no arguments, so no task starts",
                            "remove them from " + ours_->file);
    }
    findings_.Add(ours_->words[0] == "required",
                  observes_ ? "the plug-in observes every task" : "the plug-in confines every task",
                  {"slurm", State::kWarn, "jobs run unconfined whenever the plug-in does not load",
                   "make it `required` in " + ours_->file});
  }

  void CheckNode() {
    const std::string text = AskSlurm({"scontrol", "show", "config"});
    for (const absl::string_view line : absl::StrSplit(text, '\n')) {
      const std::pair<absl::string_view, absl::string_view> parts =
          absl::StrSplit(line, absl::MaxSplits('=', 1));
      controller_.emplace(absl::StripAsciiWhitespace(parts.first),
                          absl::StripAsciiWhitespace(parts.second));
    }
    if (text.empty()) {
      findings_.Warn("slurm_settings", "the controller's settings were not checked",
                     "see why `scontrol show config` fails");
    }
    CheckSettings();
    CheckGuard(has_plugin() || (text.empty() && Exists(confine::kWatcherCgroup)), findings_);
    if (!has_plugin()) return;
    CheckSlurmd();
    CheckSqueue();
    CheckPyxis();
    CheckKeptBuilds();
  }

 private:
  using Line = std::vector<ConfigLine>::const_iterator;

  // A file that was saved with Windows' line ends gives the name a further letter.
  [[nodiscard]] Line Find(const char* name) const {
    return std::ranges::find_if(stack_.plugins, [&](const ConfigLine& line) {
      return BaseName(line.words[1]).starts_with(name);
    });
  }

  [[nodiscard]] std::string PluginPath() const {
    const std::string& name = ours_->words[1];
    const std::string named = SlurmConfValue(conf_, "PluginDir");
    const std::string folders =
        named.empty() ? "/usr/lib*/slurm:/usr/lib/*/slurm-wlm:/usr/local/lib/slurm" : named;
    for (const absl::string_view folder : absl::StrSplit(folders, ':')) {
      const std::vector<std::string> found = Matching(absl::StrCat(folder, "/", name));
      if (name[0] != '/' && !found.empty()) return found[0];
    }
    return name;
  }

  // While the site observes, a job that rdmashim cannot serve runs without it.
  void StopsJobs(const char* name, const std::string& text, const std::string& remedy) {
    if (has_plugin() && !observes_) return findings_.Fail(name, text, remedy);
    findings_.Warn(name, (has_plugin() ? "once a file enforces, " : "with the plug-in, ") + text,
                   remedy);
  }

  // The node acts on its own copy, which may differ from the controller's. Of the settings that
  // stop jobs, only PrologFlags is wrong by default.
  [[nodiscard]] bool NodeLacks(const SlurmSetting& setting) const {
    if (!setting.stops_jobs || !Exists(conf_)) return false;
    const std::string value = SlurmConfValue(conf_, setting.key);
    if (setting.key != std::string_view("PrologFlags"))
      return !value.empty() && !HasWord(value, setting.word);
    // The other two imply it.
    return !HasWord(value, setting.word) && !HasWord(value, "X11") && !HasWord(value, "RunInJob");
  }

  void CheckSettings() {
    for (const SlurmSetting& setting : kSlurmSettings) {
      const bool controller_lacks =
          controller_.size() > 1 && !HasWord(controller_[setting.key], setting.word);
      if (!controller_lacks && !NodeLacks(setting)) continue;
      const std::string remedy = absl::StrCat("put ", setting.word, " in ", setting.key,
                                              controller_lacks ? "" : " in " + conf_);
      setting.stops_jobs ? StopsJobs("slurm_settings", setting.otherwise, remedy)
                         : findings_.Warn("slurm_settings", setting.otherwise, remedy);
    }
    if (controller_.size() > 1 && AnyFileNamesJobsNodes() &&
        !HasWord(controller_["SchedulerParameters"], "disable_job_shrink")) {
      findings_.Warn(
          "slurm_settings",
          "under peers = [\"job\"], a job that shrinks still reaches the nodes it gave up",
          "set rdmashim-agent up, or put disable_job_shrink in SchedulerParameters");
    }
  }

  void CheckSlurmd() {
    if (SlurmdHasLoadedPlugin().value_or(true)) return;
    findings_.all.push_back({"slurmd", observes_ ? State::kWarn : State::kFail,
                             "it began before the plug-in was listed, so no job gets a broker",
                             "restart slurmd"});
  }

  // Each job's prolog asks it.
  void CheckSqueue() {
    const std::string squeue = SlurmProgram("squeue");
    if (!squeue.empty() && Capture({squeue, "--local", "--user=0"}, kSlurmsPatience).status == 0)
      return;
    const char* const remedy = squeue.empty() ? "install Slurm's commands on this node"
                                              : "see why `squeue` fails on this node";
    // From that release the prolog is told the QOS.
    if (release_ < "26.05" && !ListFolder(absl::StrCat(policy::kTenantFolder, "/qos")).empty())
      return StopsJobs("slurm_squeue", "no job starts, as its QOS cannot be asked for", remedy);
    findings_.Warn("slurm_squeue",
                   "without squeue, a heterogeneous job's components cannot reach each other, and "
                   "an array's tasks cannot be named",
                   remedy);
  }

  void CheckPyxis() {
    const auto pyxis = Find("spank_pyxis.so");
    if (pyxis == stack_.plugins.end()) return;
    constexpr const char* kNoDevices = "the containers of pyxis get no devices";
    if (pyxis > ours_)
      StopsJobs("slurm_pyxis", kNoDevices, "list the plug-in after pyxis in " + ours_->file);
    constexpr const char* kHook = "/etc/enroot/hooks.d/97-rdmashim.sh";
    if (access(kHook, X_OK) == 0) return;
    StopsJobs("slurm_pyxis", kNoDevices,
              absl::StrCat("install examples/slurm/97-rdmashim.sh as ", kHook, ", with mode 755"));
  }

  void CheckKeptBuilds() {
    const char* const folder = Exists("/var/lib/rdmashim") ? "/var/lib/rdmashim" : "/var/lib";
    struct statvfs mount {};
    if (statvfs(folder, &mount) == 0 && (mount.f_flag & (ST_NOEXEC | ST_RDONLY)) == 0) return;
    findings_.Warn("slurm_upgrades",
                   "no job can keep its build, so an upgrade needs a drained node",
                   "make /var/lib/rdmashim writable, and mount it without noexec");
  }

  Findings& findings_;
  const bool observes_ = policy::SiteObserves();
  std::string conf_;
  std::string release_;  // of Slurm, as 24.11
  PlugStack stack_;
  Line ours_;
  std::map<std::string, std::string> controller_;
};

}  // namespace

bool CheckSlurm(Findings& findings) {
  const bool has_module = CheckPamModule(findings);
  SlurmChecks checks(findings);
  const std::string slurmd = SlurmProgram("slurmd");
  const bool is_node = !slurmd.empty() || Exists("/run/slurmd.pid");
  if (is_node || checks.has_plugin()) checks.CheckPlugin(is_node ? slurmd : SlurmProgram("srun"));
  if (is_node) {
    checks.CheckNode();
    CheckLogins(findings);
  }
  const bool serves_jobs = is_node && checks.has_plugin();
  // A login sets the guard too.
  if (const absl::Status status = slurm::CheckNode(); (serves_jobs || has_module) && !status.ok())
    findings.Add(status, "", "slurm_node", policy::SiteObserves() ? State::kWarn : State::kFail);
  return serves_jobs;
}

void CheckHostsOfJobs(Findings& findings) {
  const auto lines_for = [](const std::string& nodes) {
    policy::Value peers = {.entries = {std::string(policy::kJobPeers)}};
    return policy::AddNamedPeers(peers, nodes, policy::kHostsPath);
  };
  const auto first_line = [](const std::string& text) { return text.substr(0, text.find('\n')); };
  // A host may be several nodes, and need not have their name.
  std::string own = first_line(AskSlurm({"scontrol", "show", "aliases"}));
  std::ranges::replace(own, ' ', ',');
  if (own.empty()) own = ReadAttribute("/proc/sys/kernel/hostname");
  own.resize(std::min(own.size(), own.find('.')));
  const std::string all = first_line(AskSlurm({"sinfo", "--all", "--noheader", "--format=%N"}));
  const absl::Status here = lines_for(own);
  const absl::Status status = here.ok() && !all.empty() ? lines_for(all) : here;
  findings.Add(
      absl::Status(status.code(), absl::StrCat("a job under peers = [\"job\"] cannot start ",
                                               here.ok() ? "if it has another node: " : "here: ",
                                               status.message())),
      absl::StrCat(policy::kHostsPath, " has a line for ", all.empty() ? own : all), "hosts",
      here.ok() || policy::SiteObserves() ? State::kWarn : State::kFail);
}

}  // namespace rdmashim::cli
