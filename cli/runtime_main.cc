// rdmashim-runtime, the wrapper around an OCI runtime.
//
// It cannot confine a container. It passes a container without RDMA or NVIDIA devices to the real
// runtime untouched, and refuses one that has any, so that none runs unconfined by accident.
#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "cli/exec.h"
#include "cli/failure.h"

namespace rdmashim::cli {
namespace {

using Words = std::vector<std::string>;

// The global options of runc and crun that take the next word as their value.
constexpr auto kTakeValue = std::to_array<std::string_view>(
    {"--root", "--log", "--log-format", "--log-level", "--criu", "--rootless", "--cgroup-manager"});

// The bundle of a subcommand that makes a container.
std::optional<std::string> FindBundle(const Words& words) {
  size_t at = 0;
  while (at < words.size() && words[at].starts_with('-')) {
    at += std::ranges::count(kTakeValue, words[at]) != 0 ? 2 : 1;
  }
  if (at >= words.size() ||
      (words[at] != "create" && words[at] != "run" && words[at] != "restore")) {
    return std::nullopt;
  }
  std::string bundle = ".";
  for (; at < words.size(); ++at) {
    const size_t equals = words[at].find('=');
    const std::string name = words[at].substr(0, equals);
    if (name != "--bundle" && name != "-bundle" && name != "-b") continue;
    if (equals != std::string::npos) {
      bundle = words[at].substr(equals + 1);
    } else if (at + 1 < words.size()) {
      bundle = words[++at];
    }
  }
  return bundle;
}

bool ShowsDevices(const std::string& path) {
  const std::string plain = (std::filesystem::path(path) / "").lexically_normal();
  return plain == "/dev/" || plain.starts_with("/dev/infiniband/") ||
         plain.starts_with("/dev/nvidia");
}

absl::Status CheckBundle(const std::string& bundle) {
  const std::string path = bundle + "/config.json";
  Words paths;
  try {
    const nlohmann::json spec = nlohmann::json::parse(std::ifstream(path));
    const auto list = [&](const char* pointer) {
      return spec.value(nlohmann::json::json_pointer(pointer), nlohmann::json::array());
    };
    for (const auto& device : list("/linux/devices")) paths.push_back(device.value("path", ""));
    for (const auto& mount : list("/mounts")) paths.push_back(mount.value("source", ""));
  } catch (const nlohmann::json::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat("cannot read ", path, ": ", error.what()));
  }
  const auto found = std::ranges::find_if(paths, ShowsDevices);
  if (found == paths.end()) return absl::OkStatus();
  return absl::UnimplementedError(
      absl::StrCat("this runtime cannot confine a container that is given ", *found,
                   "; use the plain runtime, with `rdmashim run --` as the entrypoint"));
}

int Main(Words words) {
  if (const std::optional<std::string> bundle = FindBundle(words)) {
    if (const absl::Status status = CheckBundle(*bundle); !status.ok()) return Fail(status);
  }
  const char* runtime = getenv("RDMASHIM_RUNTIME");
  words.insert(words.begin(), runtime == nullptr ? "runc" : runtime);
  return Exec(words);
}

}  // namespace
}  // namespace rdmashim::cli

int main(int argc, char** argv) {
  try {
    return rdmashim::cli::Main({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    return rdmashim::cli::Fail(std::string_view(error.what()));
  }
}
