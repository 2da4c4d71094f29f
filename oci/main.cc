// rdmashim-runtime, the wrapper around runc or crun. docs/containers.md says what it does.

#include <fstream>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/daemonize.h"
#include "base/exec.h"
#include "base/failure.h"
#include "base/fd_passing.h"
#include "base/json_integer.h"
#include "broker/core/gpu_helper.h"
#include "oci/container.h"
#include "oci/create.h"
#include "oci/exec.h"
#include "oci/state.h"

namespace rdmashim::oci {
namespace {

using nlohmann::json;
using Words = RuntimeLine::Words;

// Engines show what a runtime has logged, and not always its stderr.
int FailFor(const RuntimeLine& line, const absl::Status& status) {
  if (const std::string log = line.Last({"log"}); !log.empty()) {
    const json entry = {{"level", "error"},
                        {"msg", absl::StrCat("rdmashim: ", status.message())},
                        {"time", absl::FormatTime(absl::Now(), absl::UTCTimeZone())}};
    std::ofstream(log, std::ios::app)
        << entry.dump(-1, ' ', true, json::error_handler_t::replace) << "\n";
  }
  return Fail(status);
}

// The runtime runs this once the container's namespaces and cgroup exist, and before any of it
// runs.
int Hook(const std::string& folder) {
  const ContainerRequest request = {ContainerRequest::Kind::kBegin,
                                    IntegerIn<pid_t>(json::parse(std::cin).at("pid"), "pid")};
  const UniqueFd link = ContainerSocket(folder, SocketEnd::kConnected);
  ContainerReply reply{};
  UniqueFd none;
  if (!SendWithFd(link.get(), &request, sizeof request, -1) ||
      !ReceiveWithFd(link.get(), &reply, sizeof reply, none)) {
    return Fail("the container's broker has died");
  }
  return reply[0] == '\0' ? 0 : Fail(std::string_view(reply.data()));
}

// The container's state folder; empty if it is none of ours. The runtime's own record decides, and
// an annotation, which a tenant could forge, plays no part.
absl::StatusOr<std::string> FolderOf(const RuntimeLine& line) {
  const Words candidates = StateFolders(line.id());
  if (candidates.empty()) return "";
  const json state = json::parse(OutputOf(line.Command({"state", line.id()})), nullptr, false);
  if (!state.is_object()) {
    return absl::NotFoundError("the runtime does not know this container; check its id and --root");
  }
  const std::string bundle = state.value("bundle", "");
  const auto found = std::ranges::find(candidates, bundle, Canonical);
  return found == candidates.end() ? "" : *found;
}

int Main(const Words& words) {
  if (const auto level = ParseLogLevel(getenv("RDMASHIM_LOG"))) {
    SetLogLevel(*level);
  }
  if (words.size() == 2 && words[0] == kHookSubcommand) return Hook(words[1]);
  RuntimeLine line(words);
  Words untouched = {RealRuntime()};
  untouched.insert(untouched.end(), line.given().begin(), line.given().end());
  const std::string& subcommand = line.subcommand();
  if (line.id().empty()) return Exec(untouched);

  if (subcommand == "create" || subcommand == "run" || subcommand == "restore") {
    FillStandardFds();
    const absl::StatusOr<bool> ours = PrepareContainer(line);
    return ours.ok() ? Exec(*ours ? line.Command() : untouched) : FailFor(line, ours.status());
  }
  if (subcommand != "exec" && subcommand != "delete") return Exec(untouched);
  const absl::StatusOr<std::string> folder = FolderOf(line);
  if (subcommand == "delete" && !folder.value_or("").empty()) {
    const int status = RunAndWait(untouched);
    if (status == 0) RemoveStateFolder(*folder);
    return status;
  }
  if (subcommand == "delete" && !folder.ok()) RemoveStaleFolders(line.id(), line.Last({"root"}));
  if (subcommand == "delete" || folder.value_or("-").empty()) return Exec(untouched);
  const absl::Status status = folder.ok() ? PrepareExec(line, *folder) : folder.status();
  return status.ok() ? Exec(line.Command()) : FailFor(line, status);
}

}  // namespace
}  // namespace rdmashim::oci

int main(int argc, char** argv) {
  if (argc == 1 && argv[0] == rdmashim::broker::kGpuHelperName) rdmashim::broker::RunGpuHelper();
  try {
    return rdmashim::oci::Main({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    return rdmashim::Fail(std::string_view(error.what()));
  }
}
