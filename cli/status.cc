// `rdmashim status`.
#include <iostream>

#include "absl/strings/str_join.h"
#include "base/failure.h"
#include "cli/brokers.h"
#include "cli/reports.h"
#include "control/state_folders.h"
#include "control/status_report.h"

namespace rdmashim::cli {

int Status(Output output) {
  using Command = control::ControlRequest::Command;
  absl::StatusOr<std::vector<Reply>> replies = AskAllForStatus(
      {.command = output == Output::kPrometheus ? Command::kTraffic : Command::kStatus});
  if (!replies.ok()) return Fail(replies.status());
  const Json sandboxes = AnswersOf(*std::move(replies));
  const Json dead = control::DeadSandboxes();
  if (output == Output::kJson) {
    std::cout << Dump({{"version", 1}, {"sandboxes", sandboxes}, {"dead_sandboxes", dead}}) << "\n";
  } else if (output == Output::kPrometheus) {
    std::cout << control::StatusMetrics(sandboxes, dead);
  } else {
    std::vector<std::string> paragraphs;
    for (const Json& one : sandboxes) paragraphs.push_back(control::StatusText(one));
    if (sandboxes.empty()) paragraphs.emplace_back("No live sandboxes.\n");
    for (const Json& one : dead) paragraphs.push_back(control::DeadSandboxText(one));
    std::cout << absl::StrJoin(paragraphs, "\n");
  }
  return 0;
}

}  // namespace rdmashim::cli
