// A stand-in for Slurm's daemons and commands. It loads the real plug-in, and calls its hooks in
// Slurm's order. `./dev interop slurm` has Slurm itself.
//
//   standin_slurm PLUGIN slurmd|srun|prolog|epilog|step [OPTION]... [COMMAND]
//   standin_slurm PAM_FOLDER login USER COMMAND
//
// The options are --job=ID, --rdma-policy=NAME, --argument=WORD as in plugstack.conf, and
// --user-init=COMMAND for what another plug-in runs there. For a prolog, --array=ID or
// --heterogeneous=ID, with --index=N, say what the job is part of, and --controller=down hides
// that. Every job is nobody's, in the account physics.
#include <dlfcn.h>
#include <grp.h>
#include <pwd.h>
#include <security/pam_appl.h>
#include <slurm/slurm.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <span>
#include <string>
#include <vector>

extern "C" {
#include <slurm/spank.h>
}

namespace {

constexpr uid_t kUser = 65534;
constexpr auto kSuccess = static_cast<spank_err_t>(ESPANK_SUCCESS);

spank_context_t context = S_CTX_ERROR;
spank_option* policy_option = nullptr;
std::map<std::string, std::vector<char*>> options;
void* plugin = nullptr;

void Require(bool holds) {
  if (!holds) _exit(1);
}

void Hook(const std::string& name) {
  std::vector<char*>& arguments = options["--argument"];
  auto* const hook = reinterpret_cast<spank_f*>(dlsym(plugin, ("slurm_spank_" + name).c_str()));
  Require(hook == nullptr ||
          hook(nullptr, static_cast<int>(arguments.size()), arguments.data()) == 0);
}

void Begin(spank_context_t where) {
  context = where;
  Hook("init");
  if (where == S_CTX_SLURMD) return;
  for (const char* name : options["--rdma-policy"]) Require(policy_option->cb(0, name, 0) == 0);
  Hook("init_post_opt");
}

void Become(uid_t user) {
  Require(seteuid(0) == 0 && setgroups(0, nullptr) == 0 && setgid(user) == 0 && setuid(user) == 0);
}

[[noreturn]] void ExecShell(const char* command) {
  execl("/bin/sh", "sh", "-c", command, nullptr);
  _exit(127);
}

int Await(pid_t child) {
  int status = 0;
  return waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : 128;
}

void Enter(const std::string& cgroup) {
  std::filesystem::create_directories(cgroup);
  Require(static_cast<bool>(std::ofstream(cgroup + "/cgroup.procs") << 0 << std::flush));
}

int Step(const char* command) {
  const std::string step = std::string("/sys/fs/cgroup/standin_slurm/job_") + options["--job"][0] +
                           "/step_" + std::to_string(getpid());
  Enter(step + "/slurm");
  Begin(S_CTX_REMOTE);
  Require(seteuid(kUser) == 0);
  for (const char* early : options["--user-init"]) {
    if (const pid_t child = fork(); child != 0) {
      Await(child);
      continue;
    }
    Become(kUser);
    ExecShell(early);
  }
  Hook("user_init");
  const pid_t task = fork();
  Require(seteuid(0) == 0);
  if (task == 0) {
    Enter(step + "/user/task_0");
    Hook("task_init_privileged");
    Become(kUser);
    Hook("task_init");
    ExecShell(command);
  }
  Hook("task_post_fork");
  return Await(task);
}

int Login(const char* folder, const char* user, const char* command) {
  const auto print = [](int, const pam_message** messages, pam_response** answers, void*) {
    *answers = nullptr;
    dprintf(STDERR_FILENO, "%s\n", messages[0]->msg);
    return PAM_SUCCESS;
  };
  const pam_conv conversation = {print, nullptr};
  pam_handle_t* pam = nullptr;
  Require(pam_start_confdir("login", user, &conversation, folder, &pam) == PAM_SUCCESS &&
          pam_open_session(pam, 0) == PAM_SUCCESS);
  for (char** entry = pam_getenvlist(pam); *entry != nullptr; ++entry) putenv(*entry);
  Become(getpwnam(user)->pw_uid);
  ExecShell(command);
}

}  // namespace

// What Slurm gives a plug-in.
// NOLINTBEGIN(cert-dcl50-cpp,readability-inconsistent-declaration-parameter-name)
extern "C" {
slurm_conf_t slurm_conf;

int slurm_load_job(job_info_msg_t** info, uint32_t job, uint16_t /*flags*/) {
  static slurm_job_info_t record{};
  static job_info_msg_t answer{};
  const auto number = [](const char* name) {
    return options[name].empty() ? 0 : static_cast<uint32_t>(std::stoul(options[name][0]));
  };
  record.job_id = job;
  record.array_job_id = number("--array");
  record.het_job_id = number("--heterogeneous");
  record.array_task_id = record.het_job_offset = number("--index");
  answer.record_count = 1;
  answer.job_array = &record;
  *info = &answer;
  return options["--controller"].empty() ? SLURM_SUCCESS : SLURM_ERROR;
}
void slurm_free_job_info_msg(job_info_msg_t* /*info*/) {}

spank_context_t spank_context() { return context; }

spank_err_t spank_option_register(spank_t /*spank*/, spank_option* option) {
  policy_option = option;
  return kSuccess;
}

spank_err_t spank_option_getopt(spank_t /*spank*/, spank_option* /*option*/, char** value) {
  *value = options["--rdma-policy"].empty() ? nullptr : options["--rdma-policy"].back();
  return kSuccess;
}

spank_err_t spank_get_item(spank_t /*spank*/, spank_item_t item, ...) {
  va_list arguments;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wvarargs"  // the enum before the ellipsis is Slurm's signature
  va_start(arguments, item);
#pragma GCC diagnostic pop
  *va_arg(arguments, uint32_t*) = static_cast<uint32_t>(std::stoul(options["--job"][0]));
  va_end(arguments);
  return kSuccess;
}

spank_err_t spank_getenv(spank_t /*spank*/, const char* /*name*/, char* /*value*/, int /*size*/) {
  return ESPANK_ENV_NOEXIST;
}

spank_err_t spank_setenv(spank_t /*spank*/, const char* name, const char* value, int replace) {
  return setenv(name, value, replace) == 0 ? kSuccess : ESPANK_ERROR;
}

[[gnu::format(printf, 1, 2)]] void slurm_error(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vdprintf(STDERR_FILENO, format, arguments);
  dprintf(STDERR_FILENO, "\n");
  va_end(arguments);
}
}
// NOLINTEND(cert-dcl50-cpp,readability-inconsistent-declaration-parameter-name)

int main(int argc, char** argv) {
  const std::string role = argv[2];
  if (role == "login") return Login(argv[1], argv[3], argv[4]);
  for (char* word : std::span(argv + 3, argv + argc)) {
    const size_t equals = std::string_view(word).find('=');
    if (word[0] == '-') options[std::string(word, equals)].push_back(word + equals + 1);
  }
  plugin = dlopen(argv[1], RTLD_LAZY);
  if (plugin == nullptr) slurm_error("%s", dlerror());
  Require(plugin != nullptr);
  if (role == "step") return Step(argv[argc - 1]);
  if (role == "slurmd" || role == "srun") {
    Begin(role == "srun" ? S_CTX_LOCAL : S_CTX_SLURMD);
    return 0;
  }
  context = S_CTX_JOB_SCRIPT;
  slurm_conf.prolog_flags = PROLOG_FLAG_CONTAIN;
  setenv("SLURM_JOB_ACCOUNT", "physics", 1);
  setenv("SLURM_JOB_USER", "nobody", 1);
  setenv("SLURM_JOB_UID", std::to_string(kUser).c_str(), 1);
  Hook("job_" + role);
}
