#include "host/installation.h"

#include "absl/strings/str_cat.h"
#include "base/files.h"

namespace rdmashim::host {

absl::StatusOr<Installation> FindInstallation() {
  const std::string self = Canonical("/proc/self/exe");
  if (self.empty()) return absl::FailedPreconditionError("cannot read /proc/self; mount /proc");
  for (const char* candidate : {"/librdmashim.so", "/" RDMASHIM_BIN_TO_LIB "librdmashim.so"}) {
    const std::string library = Canonical(ParentOf(self) + candidate);
    if (!library.empty()) return Installation{self, library};
  }
  return absl::NotFoundError(absl::StrCat("cannot find librdmashim.so from ", self,
                                          "; keep the two as they were built or installed"));
}

}  // namespace rdmashim::host
