// A stand-in for pyxis. As that does, this SPANK plug-in runs a program of the user's choice in
// user_init, before any task: the one that the job's STANDIN_PYXIS names.
#include <slurm/slurm_version.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

extern "C" {
#include <slurm/spank.h>

extern const char plugin_name[] = "standin_pyxis";
extern const char plugin_type[] = "spank";
extern const unsigned plugin_version = SLURM_VERSION_NUMBER;
}

int slurm_spank_user_init(spank_t spank, int /*argc*/, char** /*argv*/) {
  std::array<char, 256> program{};
  if (spank_getenv(spank, "STANDIN_PYXIS", program.data(), program.size()) != ESPANK_SUCCESS)
    return 0;
  const pid_t child = fork();
  if (child == 0) {
    if (setreuid(geteuid(), geteuid()) == 0) execl(program.data(), program.data(), nullptr);
    _exit(1);
  }
  return waitpid(child, nullptr, 0) == child ? 0 : -1;
}
