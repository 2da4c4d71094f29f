// spank_rdmashim.so, the SPANK plug-in. docs/slurm.md says what each hook is for.
//
// Slurm drains the node if a prolog, an epilog or a batch script's launch fails. So those hooks
// always succeed, and it is the task that fails, with the reason on the user's stderr.
#include <glob.h>
#include <slurm/slurm.h>

#include <cstdlib>
#include <cstring>

#include "base/exit_status.h"
#include "slurm/step.h"
#include "slurm/task.h"

// The header declares the hooks, and not with C's linkage.
#pragma GCC visibility push(default)
extern "C" {
#include <slurm/spank.h>

[[gnu::weak]] extern slurm_conf_t slurm_conf;  // Slurm's daemons export it

extern const char plugin_name[] = "rdmashim";
extern const char plugin_type[] = "spank";
extern const unsigned plugin_version = SLURM_VERSION_NUMBER;
}
#pragma GCC visibility pop

namespace rdmashim::slurm {
namespace {

using PolicyName = std::array<char, 128>;

constinit PolicyName policy_name{};  // the last that was given, which is all that Slurm passes on
constinit PolicyName first_name{};   // the first that did not come from an enclosing job
constinit const char* mistake = nullptr;  // in plugstack.conf or in the option
Task task;

const char* Variable(const char* name) {
  const char* const value = getenv(name);
  return value == nullptr ? "" : value;
}

// In slurmstepd the mistake is kept for the task to report.
int ReportMistake() {
  if (mistake == nullptr || spank_context() == S_CTX_REMOTE) return 0;
  slurm_error("rdmashim: %s", mistake);
  return -1;
}

constexpr const char* kTwoPolicies =
    "--rdma-policy is given twice, and only the last would hold; name one policy, and put a "
    "further one on a step or on `rdmashim run`";

int TakePolicy(int /*value*/, const char* name, int /*remote*/) {
  // An unset shell variable must not quietly select no policy.
  if (name == nullptr || *name == '\0' || strlen(name) >= policy_name.size()) {
    mistake =
        "--rdma-policy takes the name of a file in /etc/rdmashim/policies, of at most 127 bytes";
    return ReportMistake();
  }
  policy_name = {};
  std::string_view(name).copy(policy_name.data(), policy_name.size());
  // Slurm gives a step its job's option first. That policy holds there, whatever the step names.
  if (strcmp(name, Variable("SLURM_SPANK__SLURM_SPANK_OPTION_rdmashim_rdma_policy")) == 0) return 0;
  if (first_name[0] == '\0') first_name = policy_name;
  if (strcmp(name, first_name.data()) != 0) mistake = kTwoPolicies;
  return 0;
}

constinit spank_option policy_option = {
    const_cast<char*>("rdma-policy"),
    const_cast<char*>("NAME"),
    const_cast<char*>("put the job under /etc/rdmashim/policies/NAME.toml"),
    1,
    0,
    TakePolicy};

uint32_t JobOf(spank_t spank) {
  uint32_t job = 0;
  spank_get_item(spank, S_JOB_ID, &job);
  return job;
}

// What a prolog must ask the controller for. A step's environment has some of it too,
// but the user writes that.
struct ControllerFacts {
  explicit ControllerFacts(uint32_t job) {
    glob_t files{};
    const bool needs_qos = glob("/etc/rdmashim/tenants/qos/*", 0, nullptr, &files) != GLOB_NOMATCH;
    globfree(&files);
    if (getenv("SLURM_JOB_QOS") != nullptr || !needs_qos)
      qos.Add("qos=%s", Variable("SLURM_JOB_QOS"));
    job_info_msg_t* info = nullptr;
    if (slurm_load_job(&info, job, SHOW_ALL) != SLURM_SUCCESS) return;
    // The answer for an array's last task has the others too.
    for (const slurm_job_info_t& one : std::span(info->job_array, info->record_count)) {
      if (one.job_id != job) continue;
      if (qos.view().empty()) qos.Add("qos=%s", one.qos == nullptr ? "" : one.qos);
      part_of.Add("part_of=");
      if (one.array_job_id != 0) part_of.Add("%u_%u", one.array_job_id, one.array_task_id);
      if (one.het_job_id != 0) part_of.Add("%u+%u", one.het_job_id, one.het_job_offset);
    }
    slurm_free_job_info_msg(info);
  }

  // Each is an entry for `rdmashim slurm prolog`, and is empty if it is not known.
  Text qos;
  Text part_of;  // an array's task as 15_1, or a heterogeneous job's component as 15+1
};

// The prolog's environment comes from the controller, unlike a step's. It can be too long for a
// Text, so each entry is passed as it is.
const char* EntryOf(const char* name) {
  const char* const value = getenv(name);
  return value == nullptr ? "" : value - strlen(name) - 1;
}

void Prolog(spank_t spank) {
  char* policy = nullptr;
  spank_option_getopt(spank, &policy_option, &policy);
  const bool contained =
      &slurm_conf != nullptr && (slurm_conf.prolog_flags & PROLOG_FLAG_CONTAIN) != 0;
  const ControllerFacts facts(JobOf(spank));
  if (!RunCommand(std::array{"prolog", Text().Add("%u", JobOf(spank)).c_str(),
                             Text().Add("policy=%s", policy == nullptr ? "" : policy).c_str(),
                             contained ? "contained=" : "", facts.qos.c_str(),
                             facts.part_of.c_str(), EntryOf("SLURM_JOB_USER"),
                             EntryOf("SLURM_JOB_UID"), EntryOf("SLURM_JOB_ACCOUNT"),
                             EntryOf("SLURM_JOB_PARTITION"), EntryOf("SLURM_NODELIST")})) {
    slurm_error("rdmashim: job %u has no broker, so none of its tasks will start here",
                JobOf(spank));
  }
}

// For a batch script, and for srun, stderr is the user's by now.
int BeginTask(spank_t spank) {
  std::array<char, 16384> preload{};
  const bool begun = mistake == nullptr && task.Begin();
  if (begun &&
      spank_getenv(spank, "LD_PRELOAD", preload.data(), preload.size()) != ESPANK_NOSPACE &&
      task.AddShim(preload) &&
      spank_setenv(spank, "LD_PRELOAD", preload.data(), 1) == ESPANK_SUCCESS) {
    return 0;
  }
  dprintf(STDERR_FILENO, "rdmashim: %s\n",
          begun                ? "LD_PRELOAD has no room for the shim; shorten it"
          : mistake != nullptr ? mistake
                               : task.error());
  _exit(kFailureStatus);
}

}  // namespace
}  // namespace rdmashim::slurm

using namespace rdmashim::slurm;

int slurm_spank_init(spank_t spank, int argc, char** /*argv*/) {
  spank_option_register(spank, &policy_option);
  // If it fails, each job's prolog tries again, and refuses the job with the reason.
  if (spank_context() == S_CTX_SLURMD && !RunCommand(std::array{"guard"}))
    slurm_error("rdmashim: the node's guard has a fault; run `rdmashim guard` to see it");
  if (argc != 0) {
    mistake =
        "spank_rdmashim.so takes no arguments; have them removed from plugstack.conf, and the "
        "rules put in /etc/rdmashim";
  }
  return ReportMistake();
}

int slurm_spank_init_post_opt(spank_t spank, int /*argc*/, char** /*argv*/) {
  if (first_name[0] != '\0' && strcmp(first_name.data(), policy_name.data()) != 0)
    mistake = kTwoPolicies;
  if (spank_context() == S_CTX_REMOTE) StartConfiningChildren(JobOf(spank), policy_name.data());
  return ReportMistake();
}

// The tasks are forked next. So a plug-in that runs the user's code here must be listed earlier.
int slurm_spank_user_init(spank_t /*spank*/, int /*argc*/, char** /*argv*/) {
  ConfineChildren(Children::kNone);
  return 0;
}

int slurm_spank_job_prolog(spank_t spank, int /*argc*/, char** /*argv*/) {
  Prolog(spank);
  return 0;
}

int slurm_spank_task_init_privileged(spank_t spank, int /*argc*/, char** /*argv*/) {
  if (task.Confine(JobOf(spank), policy_name.data())) return 0;
  slurm_error("rdmashim: %s", task.error());
  return -1;
}

// By the first call slurmstepd has forked all its tasks.
int slurm_spank_task_post_fork(spank_t spank, int /*argc*/, char** /*argv*/) {
  ConfineChildren(Children::kAll);
  LinkJobCgroup(JobOf(spank));
  return 0;
}

int slurm_spank_task_init(spank_t spank, int /*argc*/, char** /*argv*/) { return BeginTask(spank); }

int slurm_spank_job_epilog(spank_t spank, int /*argc*/, char** /*argv*/) {
  RunCommand(std::array{"epilog", rdmashim::Text().Add("%u", JobOf(spank)).c_str()});
  return 0;
}
