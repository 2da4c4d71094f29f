// The checks of `rdmashim doctor` on /etc/rdmashim. They go through a start under each of its
// files, with the broker's own functions, and stop short of what a start would leave behind.
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "audit/destination.h"
#include "base/files.h"
#include "base/status_macros.h"
#include "broker/state/configure.h"
#include "cli/config_lines.h"
#include "cli/findings.h"
#include "confine/enter.h"
#include "control/peers.h"
#include "control/state_folders.h"
#include "control/wire.h"
#include "host/installation.h"
#include "policy/hosts.h"
#include "policy/identity.h"
#include "policy/policy_file.h"
#include "policy/reader.h"

namespace rdmashim::cli {
namespace {

// The layers of a job that this file binds, found as an engine would have them found.
absl::StatusOr<policy::PolicyFiles> LayersWith(const std::string& file) {
  const std::string name = BaseName(file.substr(0, file.rfind(".toml")));
  if (IsWithin(file, policy::kTenantFolder))
    return policy::LoadPolicy({.tenants = {absl::StrCat(BaseName(ParentOf(file)), "/", name)}});
  ASSIGN_OR_RETURN(policy::PolicyFiles files, policy::LoadPolicy({}));
  return policy::WithNamedPolicies(std::move(files),
                                   {IsWithin(file, policy::kNamedFolder) ? name : ""});
}

absl::Status CheckLog(const std::string& file, bool for_job) {
  if (for_job && audit::Destination::IsInherited(file)) {
    return absl::FailedPreconditionError(
        absl::StrCat("audit.file cannot be ", file, " under Slurm; log to a file or to syslog"));
  }
  // A pipe's reader would take the close for the end of the log.
  struct stat status {};
  const bool opens =
      stat(file.c_str(), &status) == 0 && !S_ISFIFO(status.st_mode) && file[0] == '/';
  return opens ? audit::Destination::Open(file).status() : audit::Destination::Check(file);
}

// A filter cannot be taken off, so a child puts it on.
absl::Status TryFilter(const protocol::Confinement& confinement, int ruleset, bool imposed) {
  std::array<int, 2> ends = {-1, -1};
  std::ignore = signal(SIGCHLD, SIG_DFL);
  const pid_t child = pipe2(ends.data(), O_CLOEXEC) == 0 ? fork() : -1;
  if (child < 0) return absl::ErrnoToStatus(errno, "cannot start a process");
  if (child == 0) {
    Text error;
    if (imposed ? confine::InstallFilter(confinement, error)
                : confine::Confine(confinement, ruleset, error))
      _exit(0);
    WriteAll(ends[1], error.view());
    _exit(1);
  }
  close(ends[1]);
  const UniqueFd reader(ends[0]);
  std::array<char, sizeof(Text) + 1> why{};
  std::ignore = TEMP_FAILURE_RETRY(read(reader.get(), why.data(), why.size() - 1));
  int status = 1;
  waitpid(child, &status, 0);
  return status == 0 ? absl::OkStatus()
                     : absl::FailedPreconditionError(
                           why[0] != '\0' ? why.data() : "a process died as it took the filter on");
}

// An engine's start makes a folder and a file there.
absl::Status TryStateFolder() {
  const std::string folder = Exists(control::kStateRoot) ? control::kStateRoot : "/run";
  const UniqueFd file(open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600));
  if (file ? WriteAll(file.get(), "room") : errno == EOPNOTSUPP) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("cannot write in ", folder, ": ", strerror(errno),
                                             "; make it a writable folder, with room"));
}

absl::Status TryStart(const policy::PolicyFiles& files, const broker::Deployment& deployment) {
  RETURN_IF_ERROR(host::FindInstallation().status());
  if (deployment.imposed) RETURN_IF_ERROR(TryStateFolder());
  ASSIGN_OR_RETURN(const broker::Config config, broker::Configure(files, {deployment}));
  ASSIGN_OR_RETURN(const protocol::Confinement confinement, broker::ConfinementFor(config));
  return TryFilter(confinement, config.landlock ? config.landlock->fd() : -1, deployment.imposed);
}

class SiteChecks {
 public:
  SiteChecks(Imposed imposed, Findings& findings) : imposed_(imposed), findings_(findings) {}

  void CheckNames() {
    for (const std::string& path : Matching(absl::StrCat(policy::kTenantFolder, "/*"))) {
      const bool is_kind = std::ranges::count(policy::kTenantKinds, BaseName(path)) != 0;
      for (const std::string& file : is_kind ? Matching(path + "/*") : std::vector{path}) {
        if (is_kind && file.ends_with(".toml")) continue;
        findings_.Warn("site_files", file + " binds no tenant",
                       absl::StrCat("name it KIND/NAME.toml, where KIND is one of ",
                                    absl::StrJoin(policy::kTenantKinds, ", ")));
        all_valid_ = false;
      }
    }
    if (const absl::Status status = policy::HostNames::Read().status();
        Exists(policy::kHostsPath) && !status.ok())
      FileFails(status, "edit it; until then no job starts whose policy names nodes");
  }

  // With the ceiling and the default, which bind every job.
  bool CheckTopFiles() {
    const absl::StatusOr<policy::PolicyFiles> files = policy::LoadPolicy({});
    const std::string fault(files.status().message());
    const bool is_default = fault.find(policy::kDefaultPath) != std::string::npos;
    if (is_default || Exists(policy::kCeilingPath) || !files.ok()) {
      const char* const path = is_default ? policy::kDefaultPath : policy::kCeilingPath;
      findings_.Add(files.ok(), absl::StrCat(path, " bounds every policy"),
                    {is_default ? "default_policy" : "ceiling", State::kFail, fault,
                     absl::StrCat("edit ", path, "; until then no job starts")});
    }
    const std::string log = files.ok() ? files->layers.settings().audit_file() : "";
    const std::string tried = log.empty() ? std::string(policy::kSyslog) : log;
    findings_.Add(CheckLog(tried, imposed_.jobs), "records can go to " + tried, "audit_log",
                  log.empty() ? State::kWarn : State::kFail);
    if (!files.ok()) return false;
    logs_.insert(log);
    CheckMode(files->layers);

    Start("start_program", "`rdmashim run`", *files, broker::kVoluntary);
    if (imposed_.jobs) Start("start_job", "a job", *files, broker::kSlurmJob);
    if (imposed_.containers) Start("start_container", "a container", *files, broker::kPod);
    return true;
  }

  void CheckOtherFiles() {
    std::vector<std::string> paths = policy::SiteFiles();
    std::erase_if(paths, [](const std::string& path) {
      return path == policy::kCeilingPath || path == policy::kDefaultPath;
    });
    for (const std::string& path : paths) {
      const absl::StatusOr<policy::PolicyFiles> files = LayersWith(path);
      const absl::Status status = files.ok() ? StartUnder(*files) : files.status();
      const bool names_it = status.message().find(path) != absl::string_view::npos;
      if (status.ok()) continue;
      FileFails({status.code(), absl::StrCat(names_it ? "" : path + ": ", status.message())},
                "edit it; until then the jobs that it binds do not start");
    }
    if (!paths.empty() && all_valid_) {
      findings_.Holds("site_files", absl::StrCat("all ", paths.size(),
                                                 " named policies and tenants' files are valid"));
    }
  }

 private:
  void FileFails(const absl::Status& status, const char* remedy) {
    all_valid_ = false;
    if (!absl::IsPermissionDenied(status) || geteuid() == 0)
      return findings_.Fail("site_files", std::string(status.message()), remedy);
    findings_.Warn("site_files", std::string(status.message()), "run this as root");
  }

  void CheckMode(const policy::Layers& layers) {
    if (layers.all()[0].kind != policy::Layer::Kind::kCeiling || !layers.all()[0].policy.observe())
      return;
    if (!policy::SiteObserves()) {
      return findings_.Holds(
          "mode", "the ceiling observes, and some files enforce for the jobs that they bind");
    }
    findings_.Add(!layers.settings().audit_file().empty(),
                  "the site observes: nothing is refused or hidden",
                  {"mode", State::kWarn, "the site observes, but keeps no log to learn from",
                   absl::StrCat("set audit.file in ", policy::kCeilingPath)});
  }

  static bool CanTry(const broker::Deployment& deployment) {
    return !confine::IsConfined() && (!deployment.imposed || geteuid() == 0);
  }

  void Start(const char* name, const char* what, const policy::PolicyFiles& files,
             const broker::Deployment& deployment) {
    if (!CanTry(deployment)) {
      return findings_.Warn(name, absl::StrCat("the start of ", what, " was not tried"),
                            deployment.imposed ? "run this as root, outside every sandbox"
                                               : "run this outside the sandbox");
    }
    const absl::Status status = TryStart(files, deployment);
    host_faults_.insert(status.ToString());
    // Jobs and containers need no Landlock, and a node that serves them may have no other use.
    const bool matters = deployment.imposed || !imposed_.any();
    findings_.Add({status.code(), absl::StrCat(what, " cannot start: ", status.message())},
                  absl::StrCat("a trial start of ", what, " worked"), name,
                  matters ? State::kFail : State::kWarn);
  }

  absl::Status StartUnder(const policy::PolicyFiles& files) {
    if (const std::string log = files.layers.settings().audit_file(); !logs_.contains(log)) {
      if (!log.empty()) RETURN_IF_ERROR(CheckLog(log, imposed_.jobs));
      logs_.insert(log);
    }
    // Only an engine applies these files.
    const broker::Deployment deployment = imposed_.jobs ? broker::kSlurmJob : broker::kPod;
    if (!CanTry(deployment)) return absl::OkStatus();
    absl::Status status = broker::Configure(files, {deployment}).status();
    return host_faults_.contains(status.ToString()) ? absl::OkStatus() : status;
  }

  const Imposed imposed_;
  Findings& findings_;
  bool all_valid_ = true;
  // A site may have thousands of tenants, and what they share is said once.
  std::set<std::string> logs_;
  std::set<std::string> host_faults_;
};

bool AnyFileHasPeers(bool (*is_meant)(const std::string& entry)) {
  return std::ranges::any_of(policy::SiteFiles(), [&](const std::string& path) {
    const absl::StatusOr<policy::Policy> policy =
        policy::ParsePolicy(policy::ReadPolicyText(path).value_or(""), path);
    return policy.ok() && std::ranges::any_of((*policy)[policy::Key::kPeers].entries, is_meant);
  });
}

void CheckAgent(Findings& findings) {
  if (!AnyFileHasPeers([](const std::string& entry) { return policy::NamesOwners(entry); })) return;
  if (!Exists(control::kAgentKeyPath)) {
    return findings.Warn("agent",
                         "rdma.peers names owners, and this node has no agent to tell apart the "
                         "jobs that share a node",
                         "set rdmashim-agent up, as agent.md in rdmashim's docs says");
  }
  // Only root may call it.
  const bool runs =
      control::Connect(control::kAgentSocket) || (geteuid() != 0 && Exists(control::kAgentSocket));
  findings.Add(
      runs, "rdmashim-agent runs, and says whose each peer is",
      {"agent", policy::SiteObserves() ? State::kWarn : State::kFail,
       "rdmashim-agent is not running, so a connect to a peer that rdma.peers names by its "
       "owner fails",
       "start it, as with `systemctl start rdmashim-agent`"});
}

}  // namespace

bool AnyFileNamesJobsNodes() {
  return !Exists(control::kAgentKeyPath) &&
         AnyFileHasPeers([](const std::string& entry) { return entry == policy::kJobPeers; });
}

void CheckSite(Imposed imposed, Findings& findings) {
  SiteChecks checks(imposed, findings);
  const bool has_top = checks.CheckTopFiles();
  checks.CheckNames();
  if (has_top) checks.CheckOtherFiles();
  if (imposed.any()) CheckAgent(findings);
  if (imposed.jobs && AnyFileNamesJobsNodes()) CheckHostsOfJobs(findings);
}

}  // namespace rdmashim::cli
