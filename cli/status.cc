// `rdmashim status`.
#include <iostream>

#include "absl/strings/str_join.h"
#include "audit/status_report.h"
#include "audit/status_socket.h"
#include "base/failure.h"
#include "cli/reports.h"

namespace rdmashim::cli {

int Status(Output output) {
  const absl::StatusOr<Json> sandboxes = audit::AskBrokers();
  if (!sandboxes.ok()) return Fail(sandboxes.status());
  if (output == Output::kJson) {
    std::cout << Dump({{"version", 1}, {"sandboxes", *sandboxes}}) << "\n";
  } else if (output == Output::kPrometheus) {
    std::cout << audit::StatusMetrics(*sandboxes);
  } else if (sandboxes->empty()) {
    std::cout << "No live sandboxes.\n";
  } else {
    const auto add = [](std::string* out, const Json& one) { *out += audit::StatusText(one); };
    std::cout << absl::StrJoin(sandboxes->begin(), sandboxes->end(), "\n", add);
  }
  return 0;
}

}  // namespace rdmashim::cli
