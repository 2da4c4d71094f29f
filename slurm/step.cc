#include "slurm/step.h"

#include <fcntl.h>

#include <cstring>
#include <tuple>

#include "sandbox/device_program.h"
#include "slurm/task.h"

namespace rdmashim::slurm {
namespace {

// A step's cgroup has slurmstepd and its task epilogs in `slurm`, and the tasks in `user`. Empty if
// this process is in no such place.
verbs::Text StepCgroup() {
  std::array<char, 4096> lines = {'\n'};
  const UniqueFd file(open("/proc/self/cgroup", O_RDONLY | O_CLOEXEC));
  std::ignore = read(file.get(), &lines[1], lines.size() - 2);
  constexpr const char* kUnified = "\n0::";  // the last line
  constexpr std::string_view kOwn = "/slurm\n";
  const char* const line = strstr(lines.data(), kUnified);
  std::string_view path = line == nullptr ? "" : line + strlen(kUnified);
  if (!path.ends_with(kOwn)) return {};
  path.remove_suffix(kOwn.size());
  return verbs::Text().Add("/sys/fs/cgroup%.*s", static_cast<int>(path.size()), path.data());
}

}  // namespace

bool GuardStep(uint32_t job, const char* policy, protocol::Confinement& confinement,
               verbs::Text& error) {
  const verbs::Text step = StepCgroup();
  if (step.view().empty()) {
    error.Add("slurmstepd is in no step's cgroup; set ProctrackType=proctrack/cgroup");
    return false;
  }
  Answer answer;
  if (!AskBroker(job, policy, answer) && !FindConfinementWithoutBroker(answer.confinement)) {
    error.Add("%s", answer.error.data());
    return false;
  }
  if (const Result result = sandbox::DenyToUsers(step.c_str(), answer.confinement); result != 0) {
    error.Add("cannot attach a device program to %s: %s", step.c_str(),
              strerror(static_cast<int>(-result)));
    return false;
  }
  // The first step makes it. Without it, a login would find no job and have no devices.
  std::ignore = symlink(
      verbs::Text().Add("%.*s", static_cast<int>(step.view().rfind('/')), step.c_str()).c_str(),
      verbs::Text().Add("%s%u%s", kJobFolder, job, kJobCgroup).c_str());
  confinement = answer.confinement;
  return true;
}

}  // namespace rdmashim::slurm
