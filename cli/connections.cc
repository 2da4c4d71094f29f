// `rdmashim connections`.
#include <iostream>

#include "base/failure.h"
#include "cli/connection_list.h"
#include "cli/reports.h"

namespace rdmashim::cli {

int Connections(const Asker& ask, const std::optional<std::string>& selector, double seconds,
                Output output) {
  const absl::StatusOr<Answers> answers =
      ask(selector, control::ConnectionsRequest{static_cast<uint32_t>(1000 * seconds)});
  if (!answers.ok()) return Fail(answers.status());
  const int status = answers->ReportMissed();
  ConnectionList list;
  bool any_answered = false;
  for (const control::Reply& reply : answers->replies) {
    if (reply.answer.ok()) list.Add(reply.entry, std::get<control::Connections>(*reply.answer));
    any_answered |= reply.answer.ok();
  }
  if (output == Output::kJson) {
    Json report = {{"version", 1}};
    answers->AddMissed(report);
    list.PrintJson(report, "connections", ConnectionList::Kind::kWatched);
  } else if (!list.empty()) {
    list.PrintTable(ConnectionList::Kind::kWatched);
  } else if (status == 0) {
    std::cout << "No connections.\n";
  }
  return selector && !any_answered ? kFailureStatus : status;
}

}  // namespace rdmashim::cli
