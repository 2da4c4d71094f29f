// `rdmashim status`.
#include <iostream>

#include "absl/strings/str_join.h"
#include "base/failure.h"
#include "cli/reports.h"
#include "cli/selector.h"
#include "cli/status_report.h"

namespace rdmashim::cli {

int Status(const std::optional<std::string>& selector, Output output) {
  const absl::StatusOr<std::vector<control::Reply>> replies =
      AskSelected(selector, control::StatusRequest{output == Output::kPrometheus});
  if (!replies.ok()) return Fail(replies.status());
  if (output == Output::kJson) {
    Json report = {{"version", 1}, {"sandboxes", Json::array()}, {"dead_sandboxes", Json::array()}};
    for (const control::Reply& reply : *replies) {
      if (reply.answer.ok()) report["sandboxes"].push_back(StatusJson(reply));
      if (reply.dead()) report["dead_sandboxes"].push_back(StatusJson(reply));
    }
    AddMissed(*replies, report);
    std::cout << Dump(report) << "\n";
  } else if (output == Output::kPrometheus) {
    std::cout << StatusMetrics(*replies);
  } else {
    std::vector<std::string> paragraphs;
    std::ranges::transform(*replies, std::back_inserter(paragraphs), StatusText);
    std::cout << (replies->empty() ? "No live sandboxes.\n" : absl::StrJoin(paragraphs, "\n"));
  }
  return ReportMissed(*replies);
}

}  // namespace rdmashim::cli
