// `rdmashim connections`.
#include <iostream>

#include "base/failure.h"
#include "cli/connection_list.h"
#include "cli/reports.h"
#include "cli/selector.h"

namespace rdmashim::cli {

int Connections(const std::optional<std::string>& selector, double seconds, Output output) {
  const absl::StatusOr<std::vector<control::Reply>> replies =
      AskSelected(selector, control::ConnectionsRequest{static_cast<uint32_t>(1000 * seconds)});
  if (!replies.ok()) return Fail(replies.status());
  const int status = ReportMissed(*replies);
  ConnectionList list;
  bool any_answered = false;
  for (const control::Reply& reply : *replies) {
    if (reply.answer.ok()) list.Add(reply.entry, std::get<control::Connections>(*reply.answer));
    any_answered |= reply.answer.ok();
  }
  if (output == Output::kJson) {
    Json report = {{"version", 1}};
    AddMissed(*replies, report);
    list.PrintJson(report, "connections", ConnectionList::Kind::kWatched);
  } else if (!list.empty()) {
    list.PrintTable(ConnectionList::Kind::kWatched);
  } else if (status == 0) {
    std::cout << "No connections.\n";
  }
  return selector && !any_answered ? kFailureStatus : status;
}

}  // namespace rdmashim::cli
