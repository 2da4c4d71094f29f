#include "slurm/task.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <cstring>
#include <tuple>

#include "confine/enter.h"
#include "slurm/job_folder.h"

namespace rdmashim::slurm {
namespace {

constexpr const char* kNoBroker =
    "this job's broker is not running on this node; submit the job again, and if that fails too, "
    "have `rdmashim doctor` run there";

// The command stands beside a module in a build tree, and at a fixed distance once installed.
Text FindCommand() {
  Dl_info module{};
  dladdr(reinterpret_cast<void*>(&FindCommand), &module);
  const char* const slash = strrchr(module.dli_fname, '/');
  const int length = slash == nullptr ? 0 : static_cast<int>(slash - module.dli_fname);
  Text path;
  path.Add("%.*s/rdmashim", length, module.dli_fname);
  if (access(path.c_str(), X_OK) == 0) return path;
  return Text().Add("%.*s/%s/rdmashim", length, module.dli_fname, RDMASHIM_MODULES_TO_BIN);
}

}  // namespace

bool RunCommand(std::span<const char* const> words, std::span<std::byte> output) {
  const Text command = FindCommand();
  std::array<const char*, 20> argv = {command.c_str(), "slurm", "--"};
  std::ranges::copy(words, argv.begin() + 3);
  const UniqueFd file(memfd_create("output", MFD_CLOEXEC));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, file.get(), STDOUT_FILENO);
  // In a setuid program, such as su, the environment is the caller's.
  std::array<char*, 1> environment = {nullptr};
  pid_t child = 0;
  const int error = posix_spawn(&child, argv[0], &actions, nullptr, const_cast<char**>(argv.data()),
                                environment.data());
  posix_spawn_file_actions_destroy(&actions);
  int status = 1;
  return file && error == 0 && TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child &&
         status == 0 && pread(file.get(), output.data(), output.size(), 0) == std::ssize(output);
}

UniqueFd AskBroker(uint32_t job, const char* policy, control::Offer& offer, Text& error) {
  UniqueFd link =
      control::Connect(Text().Add("%s%u%s", kJobFolder, job, control::kSocketName).view());
  std::array<char, 900> why{};
  if (!link) {
    const UniqueFd file(
        open(Text().Add("%s%u%s", kJobFolder, job, kJobError).c_str(), O_RDONLY | O_CLOEXEC));
    std::ignore = read(file.get(), why.data(), why.size() - 1);
  }
  control::Send(link.get(), control::Kind::kJoin, policy);
  if (control::Joiner(link.get(), why[0] == '\0' ? kNoBroker : why.data(), error)
          .ReceiveOffer(offer))
    return link;
  if (!RunCommand(std::array{"filter"}, std::as_writable_bytes(std::span(&offer.confinement, 1))))
    offer.confinement.instructions = 0;
  return {};
}

bool ConfineWithoutBroker(const protocol::Confinement& confinement) {
  if (confinement.instructions == 0) return false;
  // Root needs no no_new_privs, which would stop enroot's helpers, as they have file capabilities.
  const uid_t user = geteuid();
  if (syscall(SYS_setresuid, -1, 0, -1) != 0) prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  Text error;
  const bool installed = static_cast<bool>(confine::InstallFilter(confinement, error));
  return syscall(SYS_setresuid, -1, user, -1) == 0 && installed;
}

bool Task::Confine(uint32_t job, const char* policy) {
  UniqueFd link = AskBroker(job, policy, offer_, error_);
  // Another plug-in may run the user's code before Begin stops the task.
  if (!link) return ConfineWithoutBroker(offer_.confinement);
  broker_ = link.release();
  return control::Joiner(broker_, kNoBroker, error_).Accept(offer_);
}

bool Task::Begin() {
  const UniqueFd link(std::exchange(broker_, -1));
  return error_.view().empty() && control::Joiner(link.get(), kNoBroker, error_).Begin();
}

// The shim goes last, as some libraries insist on being first. A step inherits the batch script's
// value.
bool Task::AddShim(std::span<char> preload) const {
  if (strstr(preload.data(), offer_.shim.data()) != nullptr) return true;
  const std::span<char> rest = preload.subspan(strlen(preload.data()));
  return snprintf(rest.data(), rest.size(), "%s%s", preload[0] == '\0' ? "" : ":",
                  offer_.shim.data()) < std::ssize(rest);
}

}  // namespace rdmashim::slurm
