#include "cli/run.h"

#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "cli/exec.h"
#include "cli/failure.h"
#include "sandbox/enter.h"

namespace rdmashim::cli {
namespace {

namespace fs = std::filesystem;

// The library stands beside the command in a build tree, and at a fixed distance once installed.
absl::StatusOr<std::string> FindLibrary(const fs::path& self) {
  for (const char* candidate : {"librdmashim.so", RDMASHIM_BIN_TO_LIB "librdmashim.so"}) {
    std::error_code error;
    const std::string path = fs::canonical(self.parent_path() / candidate, error);
    if (error) continue;
    if (path.find_first_of(": ") == std::string::npos) return path;
    return absl::FailedPreconditionError(absl::StrCat(
        "LD_PRELOAD cannot name ", path, "; move it to a path with no space or colon"));
  }
  return absl::NotFoundError(absl::StrCat("cannot find librdmashim.so from ", self.native(),
                                          "; keep the two as they were built or installed"));
}

bool Enter(const fs::path& self, const broker::Options& options, verbs::Text& error) {
  if (sandbox::IsConfined()) {
    if (options.devices.empty() && options.gpus.empty()) {
      return sandbox::JoinSandbox(options.policy.empty() ? nullptr : options.policy.c_str(), error);
    }
    error.Add(
        "already in a sandbox, whose devices cannot be changed; leave --device and --gpu out to "
        "join "
        "it, or start outside it");
    return false;
  }
  std::vector<const char*> arguments;
  if (!options.policy.empty()) arguments = {"--policy", options.policy.c_str()};
  if (!options.learn.empty()) arguments = {"--learn", options.learn.c_str()};
  for (const std::string& device : options.devices) {
    arguments.insert(arguments.end(), {"--device", device.c_str()});
  }
  for (const std::string& gpu : options.gpus)
    arguments.insert(arguments.end(), {"--gpu", gpu.c_str()});
  return sandbox::EnterNewSandbox(self.c_str(), arguments, getenv("RDMASHIM_LOG"), error);
}

}  // namespace

int Run(const broker::Options& options, const std::vector<std::string>& command) {
  std::error_code failure;
  const fs::path self = fs::read_symlink("/proc/self/exe", failure);
  if (failure) return Fail("cannot read /proc/self; mount /proc");
  const absl::StatusOr<std::string> library = FindLibrary(self);
  if (!library.ok()) return Fail(library.status());

  verbs::Text error;
  if (!Enter(self, options, error)) return Fail(error.view());

  // Last, as some libraries, such as AddressSanitizer's, insist on being first.
  const char* preloaded = getenv("LD_PRELOAD");
  const bool others = preloaded != nullptr && *preloaded != '\0';
  setenv("LD_PRELOAD", (others ? absl::StrCat(preloaded, ":", *library) : *library).c_str(), 1);
  if (!options.policy.empty()) setenv("RDMASHIM_POLICY", options.policy.c_str(), 1);
  return Exec(command);
}

}  // namespace rdmashim::cli
