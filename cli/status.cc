// `rdmashim status`.
#include <iostream>

#include "absl/strings/str_join.h"
#include "audit/state_folders.h"
#include "audit/status_report.h"
#include "audit/status_socket.h"
#include "base/failure.h"
#include "cli/reports.h"

namespace rdmashim::cli {

int Status(Output output) {
  const absl::StatusOr<Json> sandboxes = audit::AskBrokers();
  if (!sandboxes.ok()) return Fail(sandboxes.status());
  const Json dead = audit::DeadSandboxes();
  if (output == Output::kJson) {
    std::cout << Dump({{"version", 1}, {"sandboxes", *sandboxes}, {"dead_sandboxes", dead}})
              << "\n";
  } else if (output == Output::kPrometheus) {
    std::cout << audit::StatusMetrics(*sandboxes, dead);
  } else {
    std::vector<std::string> paragraphs;
    for (const Json& one : *sandboxes) paragraphs.push_back(audit::StatusText(one));
    if (sandboxes->empty()) paragraphs.emplace_back("No live sandboxes.\n");
    for (const Json& one : dead) paragraphs.push_back(audit::DeadSandboxText(one));
    std::cout << absl::StrJoin(paragraphs, "\n");
  }
  return 0;
}

}  // namespace rdmashim::cli
