#include "audit/identity.h"

#include <array>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/files.h"

namespace rdmashim::audit {
namespace {

std::string ReadProcFile(pid_t process, const char* name) {
  // A process can claim any range of its memory as its environment.
  constexpr size_t kMostBytes = size_t{1} << 20;
  return ReadWholeFile(absl::StrCat("/proc/", process, "/", name), kMostBytes).value_or("");
}

// Returns the variable's value, which is empty if it is not set.
absl::string_view VariableIn(const std::string& environment, const char* name) {
  for (absl::string_view entry : absl::StrSplit(environment, absl::ByChar('\0'))) {
    if (absl::ConsumePrefix(&entry, name) && absl::ConsumePrefix(&entry, "=")) return entry;
  }
  return "";
}

struct Launcher {
  const char* sign;        // it sets this in each rank, and nowhere else
  const char* local_size;  // and this to the number of ranks on the node
};
constexpr auto kLaunchers = std::to_array<Launcher>({
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"},
    {"PMI_RANK", "MPI_LOCALNRANKS"},
    {"PMIX_RANK", "PALS_LOCAL_SIZE"},
    {"LOCAL_RANK", "LOCAL_WORLD_SIZE"},
});

// Slurm writes "1(x4)" for one on each of four nodes, and "2,1" for a mix.
bool IsOneOnEachNode(absl::string_view sizes) {
  for (const absl::string_view size : absl::StrSplit(sizes, ',')) {
    if (size.substr(0, size.find('(')) != "1") return false;
  }
  return true;
}

}  // namespace

Identity Identity::Of(pid_t process) {
  Identity identity = {process, std::string(absl::StripSuffix(ReadProcFile(process, "comm"), "\n")),
                       std::nullopt};
  const std::string environment = ReadProcFile(process, "environ");
  // The innermost launcher's first: torchrun runs under mpirun, and that under Slurm.
  for (const char* name :
       {"RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    if (uint32_t rank = 0;
        !identity.rank && absl::SimpleAtoi(VariableIn(environment, name), &rank)) {
      identity.rank = rank;
    }
  }
  return identity;
}

bool IsOneOfSeveralRanks(pid_t process) {
  const std::string environment = ReadProcFile(process, "environ");
  bool launched = false;
  bool alone = false;
  for (const auto& [sign, local_size] : kLaunchers) {
    if (VariableIn(environment, sign).empty()) continue;
    launched = true;
    const absl::string_view sizes = VariableIn(environment, local_size);
    if (sizes.empty()) continue;
    if (!IsOneOnEachNode(sizes)) return true;
    alone = true;
  }
  return launched && !alone;
}

}  // namespace rdmashim::audit
