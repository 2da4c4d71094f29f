// `rdmashim connections`.
#include <iostream>

#include "base/failure.h"
#include "cli/brokers.h"
#include "cli/connection_list.h"
#include "cli/reports.h"
#include "cli/selector.h"

namespace rdmashim::cli {

int Connections(const std::optional<std::string>& selector, double seconds, Output output) {
  const absl::StatusOr<std::vector<std::string>> sandboxes =
      selector ? SelectSandboxes(*selector) : ListSandboxes();
  if (!sandboxes.ok()) return Fail(sandboxes.status());
  ConnectionList list;
  const std::vector<Reply> replies = Ask(*sandboxes,
                                         {.command = control::ControlRequest::Command::kConnections,
                                          .interval_ms = static_cast<uint32_t>(1000 * seconds)},
                                         [&](Json& answer) { list.Take(answer); });
  if (selector && replies.empty()) return Fail(NoSuchSandbox(*selector));
  if (AnswersOf(replies).empty() && selector) return kFailureStatus;

  if (output == Output::kJson) {
    std::cout << R"({"version":1,"connections":)";
    list.PrintJson(ConnectionList::Kind::kWatched, std::cout);
    std::cout << R"(,"unanswered":)" << Dump(Unanswered(replies)) << "}\n";
  } else if (list.size() == 0) {
    std::cout << "No connections.\n";
  } else {
    list.PrintTable(ConnectionList::Kind::kWatched, std::cout);
  }
  return 0;
}

}  // namespace rdmashim::cli
