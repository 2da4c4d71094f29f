// `rdmashim status`.
#include <iostream>

#include "absl/strings/str_join.h"
#include "audit/state_folders.h"
#include "audit/status_report.h"
#include "base/failure.h"
#include "cli/brokers.h"
#include "cli/reports.h"

namespace rdmashim::cli {

int Status(Output output) {
  using Command = audit::ControlRequest::Command;
  absl::StatusOr<std::vector<Reply>> replies = AskAllForStatus(
      {.command = output == Output::kPrometheus ? Command::kTraffic : Command::kStatus});
  if (!replies.ok()) return Fail(replies.status());
  const Json sandboxes = AnswersOf(*std::move(replies));
  const Json dead = audit::DeadSandboxes();
  if (output == Output::kJson) {
    std::cout << Dump({{"version", 1}, {"sandboxes", sandboxes}, {"dead_sandboxes", dead}}) << "\n";
  } else if (output == Output::kPrometheus) {
    std::cout << audit::StatusMetrics(sandboxes, dead);
  } else {
    std::vector<std::string> paragraphs;
    for (const Json& one : sandboxes) paragraphs.push_back(audit::StatusText(one));
    if (sandboxes.empty()) paragraphs.emplace_back("No live sandboxes.\n");
    for (const Json& one : dead) paragraphs.push_back(audit::DeadSandboxText(one));
    std::cout << absl::StrJoin(paragraphs, "\n");
  }
  return 0;
}

}  // namespace rdmashim::cli
