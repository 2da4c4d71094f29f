#include "oci/exec.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/fd_passing.h"
#include "base/files.h"
#include "broker/state/configure.h"
#include "confine/enter.h"
#include "control/state_folders.h"
#include "oci/container.h"
#include "oci/spec.h"
#include "oci/state.h"
#include "oci/strict_json.h"

namespace rdmashim::oci {
namespace {

// With the listener closed, every call that the filter traps fails.
absl::Status JoinWithoutBroker() {
  const absl::StatusOr<protocol::Confinement> confinement = broker::ConfinementWithoutBroker();
  if (!confinement.ok()) return confinement.status();
  Text error;
  return confine::InstallFilter(*confinement, error) ? absl::OkStatus()
                                                     : absl::FailedPreconditionError(error.c_str());
}

// crun takes any path, and a cgroup beside the container's has no device rules.
absl::Status CheckOptions(const RuntimeLine& line) {
  for (const std::string& cgroup : line.Values("cgroup")) {
    if (absl::StrContains(cgroup, "..")) {
      return absl::FailedPreconditionError(
          "a --cgroup with \"..\" could leave the container's device cgroup; name one below it");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status PrepareExec(RuntimeLine& line, const std::string& folder) {
  using nlohmann::json;
  // Before this process becomes an older build, which would not look.
  if (absl::Status status = CheckOptions(line); !status.ok()) return status;
  const UniqueFd link = ContainerSocket(folder, SocketEnd::kConnected);
  if (link) BecomeBuildOf(PeerOf(link.get()).pid, line);
  const absl::StatusOr<OciSpec> spec =
      OciSpec::Parse(ReadWholeFile(folder + "/config.json").value_or("{}"), folder);
  if (!spec.ok()) return spec.status();
  const std::string file = line.Last("process");
  const absl::StatusOr<std::string> text = file.empty() ? "" : ReadWholeFile(file);
  if (!text.ok()) return text.status();
  const absl::StatusOr<json> parsed =
      file.empty() ? json{{"env", spec->json().at("process").value("env", json::array())}}
                   : ParseStrictly(*text);
  if (!parsed.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot read ", file, ": ", parsed.status().message()));
  }
  json process = *parsed;
  absl::Status status = spec->CheckProcess(process);
  status.Update(spec->CheckProcess({{"capabilities", {{"added", line.Values("cap")}}}}));
  // An operator must still be able to look into a container whose broker has died.
  if (status.ok())
    status = !link && control::AwaitUnlocked(folder, 0) ? JoinWithoutBroker() : JoinContainer(link);
  if (!status.ok()) return status;

  if (file.empty()) {
    for (const std::string& variable : line.Values("env")) process["env"].push_back(variable);
  }
  if (spec->HasShim()) OciSpec::PreloadIn(process);
  if (file.empty()) {
    for (const std::string variable : process["env"]) {
      if (variable.starts_with("LD_PRELOAD=")) line.Add("env", variable);
    }
    return absl::OkStatus();
  }
  // The runtime is given what was checked.
  line.Set("process", ExecFile(folder, getpid()));
  return WriteJson(ExecFile(folder, getpid()), process);
}

}  // namespace rdmashim::oci
