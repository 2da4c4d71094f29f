#include "slurm/commands.h"

#include <sys/stat.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/cgroups.h"
#include "base/daemonize.h"
#include "base/exec.h"
#include "base/failure.h"
#include "base/files.h"
#include "base/path.h"
#include "base/status_macros.h"
#include "broker/daemon.h"
#include "broker/state/configure.h"
#include "control/job_build.h"
#include "control/state_folders.h"
#include "host/netlink.h"
#include "host/rdma_devices.h"
#include "slurm/builds.h"
#include "slurm/controller.h"
#include "slurm/exempt_jobs.h"
#include "slurm/guard.h"
#include "slurm/job_folder.h"
#include "slurm/relaunch.h"
#include "slurm/task.h"
#include "tenancy/hold_store.h"

namespace rdmashim::slurm {
namespace {

std::string FolderOfJob(uint32_t job) { return absl::StrCat(kJobFolder, job); }
std::string BrokerCgroup(uint32_t job) { return absl::StrCat(kCgroupMount, "/rdmashim-job-", job); }

template <typename T>
absl::Status Print(const T& value) {
  return WriteAll(STDOUT_FILENO, {reinterpret_cast<const char*>(&value), sizeof value})
             ? absl::OkStatus()
             : absl::ErrnoToStatus(errno, "cannot answer");
}

// Without a file for any QOS, no layer depends on it.
bool LacksQos(const Facts& facts) {
  return !facts.contains("qos") && !ListFolder(absl::StrCat(policy::kTenantFolder, "/qos")).empty();
}

absl::Status CheckSetUp(const Facts& facts) {
  // Without Contain the first step starts the prolog, with a list of nodes that the user has
  // written.
  if (!facts.contains("contained")) {
    return absl::FailedPreconditionError(
        "slurm.conf lacks PrologFlags=Contain, which rdmashim needs; ask the cluster's "
        "administrator");
  }
  if (LacksQos(facts)) {
    return absl::UnavailableError(
        "squeue did not say which QOS this job has; submit it again, and if that fails too, have "
        "`rdmashim doctor` run on this node");
  }
  if (!facts.contains("SLURM_JOB_USER")) {
    return absl::NotFoundError(
        "Slurm did not say whose job this is; check that squeue works on this node");
  }
  return absl::OkStatus();
}

// librdmacm would load the module by this request, but by then a step's nodes are settled.
void LoadConnectionManager() {
  if (host::CmNodeNumber() || host::ListRdmaDevices().empty()) return;
  constexpr std::array<char, 8> kType = {"rdma_cm"};
  host::AskKernel(RDMA_NLDEV_CMD_GET_CHARDEV, false,
                  {{{RDMA_NLDEV_ATTR_CHARDEV_TYPE, host::BytesOf(kType)}}});
}

// The names by which scancel and squeue know the job.
std::vector<std::string> SelectorsOf(uint32_t job, Facts& facts) {
  std::vector<std::string> selectors = {absl::StrCat("job:", job),
                                        "user:" + facts["SLURM_JOB_USER"],
                                        "account:" + facts["SLURM_JOB_ACCOUNT"]};
  if (!facts.contains("part_of")) selectors.emplace_back(control::kUnknownSelectors);
  if (const std::string& part = facts["part_of"]; !part.empty())
    selectors.insert(selectors.end(),
                     {"job:" + part, "job:" + part.substr(0, part.find_first_of("_+"))});
  return selectors;
}

void AddControllersFacts(uint32_t job, Facts& facts) {
  if (facts.contains("SLURM_JOB_QOS")) facts["qos"] = facts["SLURM_JOB_QOS"];  // from 26.05 on
  const std::optional<JobRecord> record = AskController(job, facts);
  if (!record) return;
  // With PrologFlags=RunInJob there is no prolog's environment to take these from.
  facts.insert({{"qos", record->qos},
                {"SLURM_JOB_USER", record->user},
                {"SLURM_JOB_PARTITION", record->partition},
                {"SLURM_JOB_ACCOUNT", record->account}});
  facts["part_of"] = record->part_of;
  if (!record->nodes.empty()) facts["SLURM_NODELIST"] = record->nodes;
}

// All that the broker needs but the guard.
broker::Startup DescribeJob(uint32_t job, Facts facts) {
  const std::string& user = facts["SLURM_JOB_USER"];
  uid_t uid = 0;
  if (!absl::SimpleAtoi(facts["SLURM_JOB_UID"], &uid)) uid = 0;
  // A job that was submitted to several partitions has its own first.
  const std::string& partitions = facts["SLURM_JOB_PARTITION"];
  policy::PolicySources sources = {.job_nodes = facts["SLURM_NODELIST"],
                                   .has_agent = Exists(control::kAgentKeyPath)};
  Json owner = {{"job", absl::StrCat(job)}, {"user", user}};
  for (const auto& [kind, name] :
       {std::pair("partition", partitions.substr(0, partitions.find(','))),
        {"qos", facts["qos"]},
        {"account", facts["SLURM_JOB_ACCOUNT"]},
        {"user", user}}) {
    if (name.empty()) continue;
    sources.tenants.push_back(absl::StrCat(kind, "/", name));
    owner[kind] = name;
  }
  // To scancel, the id of an array's last task means the whole array.
  const std::vector<std::string> selectors = SelectorsOf(job, facts);
  const std::string& part = facts["part_of"];
  const std::string remedy =
      absl::StrCat("`scancel ", part.empty() ? absl::StrCat(job) : part, "`");
  return {.deployment = broker::kSlurmJob,
          .sources = sources,
          .ownership = {owner, selectors, remedy, uid},
          .policy_name = facts["policy"],
          .folder = FolderOfJob(job),
          .cgroup = BrokerCgroup(job)};
}

// The broker reads the files for itself. This says what becomes of the job if there is none.
bool IsOnlyObserved(const broker::Startup& startup, const Facts& facts) {
  if (policy::SiteObserves()) return true;
  absl::StatusOr<policy::PolicyFiles> files = policy::LoadPolicy(startup.sources);
  if (files.ok()) files = policy::WithNamedPolicies(*std::move(files), {startup.policy_name});
  // Only facts that the user cannot have written show that no tenant's file enforces.
  return files.ok() && files->layers.observes() && CheckSetUp(facts).ok();
}

absl::Status StartBroker(broker::Startup startup) {
  ASSIGN_OR_RETURN(const UniqueFd link, broker::StartDaemon(std::move(startup)));
  control::Frame frame;
  Text error;
  if (control::Expect(link.get(), control::Kind::kDone, frame,
                      "the job's broker died as it started", error))
    return absl::OkStatus();
  return absl::FailedPreconditionError(error.c_str());
}

absl::Status StartJob(uint32_t job, Facts facts) {
  absl::StatusOr<confine::JobCgroups> guard = SetGuard(ExemptUsers::Read());
  NoteThatSlurmdHasPlugin().IgnoreError();
  const std::string folder = FolderOfJob(job);
  mkdir(control::kStateRoot, 0711);
  if (mkdir(folder.c_str(), 0700) != 0) return absl::ErrnoToStatus(errno, "cannot make " + folder);

  AddControllersFacts(job, facts);
  broker::Startup startup = DescribeJob(job, facts);
  absl::Status status;
  if (IsOnlyObserved(startup, facts)) {
    status = WritePrivateFile(folder + kJobObserved, startup.policy_name);
  } else {
    LoadConnectionManager();
    status = guard.ok() ? CheckSetUp(facts) : guard.status();
  }
  startup.job_cgroups.emplace(guard.ok() ? *std::move(guard) : confine::JobCgroups(UniqueFd()));
  if (status.ok()) status = StartBroker(std::move(startup));
  if (!status.ok())
    WritePrivateFile(folder + kJobError, std::string(status.message())).IgnoreError();
  return status;
}

// The copy of this command starts the broker, which then offers the copy of the shim.
absl::Status Prolog(uint32_t job, std::vector<std::string> words, Facts facts) {
  EndJob(job);  // of a run before a requeue, if slurmd missed its end
  if (const absl::StatusOr<std::string> command = KeepBuildFor(job); command.ok()) {
    words[0] = "start";
    words.insert(words.begin(), {*command, "slurm", "--"});
    Exec(words);
  } else {
    Log(LogLevel::kWarn,
        absl::StrCat(command.status().message(), ", so an upgrade would break this job"));
  }
  return StartJob(job, std::move(facts));
}

absl::Status PrintFilterWithoutBroker() {
  const absl::StatusOr<protocol::Confinement> confinement = broker::ConfinementWithoutBroker();
  return confinement.ok() ? Print(*confinement) : confinement.status();
}

absl::Status PrepareLogin(uid_t user) {
  // Its own cgroup, as the caller may be outside the job's PID namespace, which /proc then shows.
  const std::string own = CgroupOf(getpid(), "devices");
  const bool in_exempt_job = ExtendExemption();
  for (const std::string& name : ListFolder(control::kStateRoot)) {
    const std::string folder = absl::StrCat(control::kStateRoot, "/", name);
    const std::string cgroup = folder.starts_with(kJobFolder) ? Canonical(folder + kJobCgroup) : "";
    Login login{};
    if (!cgroup.empty() && IsWithin(own, cgroup) &&
        absl::SimpleAtoi(folder.substr(strlen(kJobFolder)), &login.job)) {
      return Print(login);
    }
  }
  if (in_exempt_job || policy::SiteObserves()) return Print(Login{});
  const ExemptUsers exempt = ExemptUsers::Read();
  if (exempt.Has(user)) return Print(Login{});
  if (!WatcherRuns()) {
    // A login can come before slurmd has started. But a guard would shut out the jobs of a slurmd
    // that is yet to be restarted with the plug-in.
    if (SlurmdLacksPlugin()) return Print(Login{});
    RETURN_IF_ERROR(SetGuard(exempt).status());
  }
  const absl::StatusOr<protocol::Confinement> confinement = broker::ConfinementWithoutBroker();
  return confinement.ok() ? Print(Login{0, *confinement}) : confinement.status();
}

absl::Status Dispatch(const std::vector<std::string>& words) {
  if (words[0] == "exempt") {
    ExtendExemption();
    return absl::OkStatus();
  }
  uint32_t number = 0;
  if (words.size() >= 2 && absl::SimpleAtoi(words[1], &number)) {
    Facts facts;
    for (const std::string& entry : std::span(words).subspan(2))
      facts.insert(absl::StrSplit(entry, absl::MaxSplits('=', 1)));
    if (words[0] == "login") return PrepareLogin(number);
    if (words[0] == "prolog") return Prolog(number, words, std::move(facts));
    if (words[0] == "start") return StartJob(number, std::move(facts));
    if (words[0] == "unserved") {
      return LetRunNatively(number, facts["policy"], facts) ? Print(protocol::Confinement{})
                                                            : PrintFilterWithoutBroker();
    }
    if (words[0] == "epilog") {
      EndJob(number);
      return absl::OkStatus();
    }
  }
  return absl::InvalidArgumentError("the plug-in is of another version; reinstall rdmashim");
}

}  // namespace

void EndJob(uint32_t job) {
  // Only the job's own build can tell its broker to stop, and so to write its last records.
  const std::string id = absl::StrCat(job);
  if (const Text command = control::FileOfOtherBuild(id.c_str(), "rdmashim", "/proc/self/exe");
      !command.view().empty()) {
    RunAndWait({command.c_str(), "slurm", "--", "epilog", id});
  }
  const std::string folder = FolderOfJob(job);
  const UniqueFd link = control::Connect(folder + control::kSocketName);
  control::Send(link.get(), control::Kind::kStop);
  constexpr int kSecondsToFlush = 15;
  control::AwaitUnlocked(folder, kSecondsToFlush);
  RemoveCgroup(BrokerCgroup(job));
  control::RemoveFolder(folder);
  tenancy::ForgetEnded();
  ReleaseBuildOf(job);
}

int Perform(const std::vector<std::string>& words) {
  if (words[0] == "observes") return Print(policy::SiteObserves()).ok() ? 0 : kFailureStatus;
  if (words.size() >= 3 && (words[0] == "shim" || words[0] == "apptainer"))
    return (words[0] == "shim" ? RelaunchWithJobsShim
                               : RelaunchApptainer)(std::span(words).subspan(1));
  // su runs the PAM module with its caller's real uid, who could then signal this process.
  if (geteuid() != 0 || setresuid(0, 0, 0) != 0) return Fail("only Slurm runs this subcommand");
  FillStandardFds();  // Slurm closes a prolog's
  umask(022);
  if (words[0] == "guard") {
    const int status = Guard(false);
    const absl::Status noted = NoteThatSlurmdHasPlugin();
    return noted.ok() ? status : Fail(noted);
  }
  const absl::Status status = Dispatch(words);
  return status.ok() ? 0 : Fail(status);
}

}  // namespace rdmashim::slurm
