#include "audit/identity.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/files.h"

namespace rdmashim::audit {

Identity Identity::Of(pid_t process) {
  const auto read = [&](const char* name) {
    // A process can claim any range of its memory as its environment.
    constexpr size_t kMostBytes = size_t{1} << 20;
    return ReadWholeFile(absl::StrCat("/proc/", process, "/", name), kMostBytes).value_or("");
  };
  Identity identity = {process, std::string(absl::StripSuffix(read("comm"), "\n")), std::nullopt};
  const std::string environment = read("environ");
  // The innermost launcher's first: torchrun runs under mpirun, and that under Slurm.
  for (const char* name :
       {"RANK=", "OMPI_COMM_WORLD_RANK=", "PMIX_RANK=", "PMI_RANK=", "SLURM_PROCID="}) {
    for (absl::string_view entry : absl::StrSplit(environment, absl::ByChar('\0'))) {
      if (uint32_t rank = 0;
          !identity.rank && absl::ConsumePrefix(&entry, name) && absl::SimpleAtoi(entry, &rank)) {
        identity.rank = rank;
      }
    }
  }
  return identity;
}

}  // namespace rdmashim::audit
