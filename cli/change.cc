#include "cli/change.h"

#include <iostream>

#include "absl/strings/str_format.h"
#include "base/failure.h"
#include "base/json_integer.h"
#include "base/printable.h"
#include "cli/brokers.h"
#include "cli/connection_list.h"
#include "cli/selector.h"
#include "policy/cut.h"
#include "policy/reader.h"

namespace rdmashim::cli {
namespace {

using control::ControlRequest;
using Texts = std::vector<std::string>;

// With the caller's rights, and before any broker is asked.
absl::Status AddOwnPolicy(const std::string& file, ControlRequest& request) {
  if (file.empty()) return policy::ParseCutPeers(request.peers).status();
  absl::StatusOr<policy::OwnPolicy> own = policy::OwnPolicy::Read(file);
  if (!own.ok()) return own.status();
  request.own = *std::move(own);
  if (!file.starts_with('/')) request.own->path = request.own->folder + "/" + file;
  return policy::ParsePolicy(request.own->text, file).status();
}

Json OutcomeOf(const Reply& reply) {
  if (!reply.answer.ok()) {
    return {{"sandbox", reply.sandbox}, {"error", std::string(reply.answer.status().message())}};
  }
  Json outcome = *reply.answer;
  outcome.erase("uid");
  outcome.erase("broker_pid");
  return outcome;
}

void PrintOutcome(const Json& outcome, const ControlRequest& request, size_t refused) {
  const std::string id = Printable(outcome["sandbox"]);
  if (outcome.contains("error")) return;
  const bool is_cut = request.command == ControlRequest::Command::kCut;
  std::cout << absl::StrFormat("sandbox %s: %s%d %s %s%s\n", id,
                               request.dry_run ? "nothing has changed; "
                               : is_cut        ? ""
                                               : "the policy has changed; ",
                               refused, refused == 1 ? "connection" : "connections",
                               request.dry_run ? "would be " : "",
                               request.keep ? "kept against it" : "cut");
  for (const Json& warning : outcome["warnings"])
    std::cout << "  note: " << Printable(warning) << '\n';
  for (const Json& what : outcome["not_taken_back"]) {
    std::cout << "  not taken back: " << Printable(what) << '\n';
  }
}

int StatusAfter(const std::vector<Reply>& replies) {
  bool whole = true;
  bool changed = replies.empty();
  for (const Reply& reply : replies) {
    whole &= reply.answer.ok() && reply.answer->at("not_taken_back").empty();
    changed |= reply.answer.ok() || absl::IsDataLoss(reply.answer.status());
  }
  return whole ? 0 : changed ? 1 : kFailureStatus;
}

}  // namespace

int Change(const std::optional<std::string>& selector, const std::string& file,
           ControlRequest request, Output output) {
  if (const absl::Status status = AddOwnPolicy(file, request); !status.ok()) return Fail(status);
  const absl::StatusOr<Texts> sandboxes = selector ? SelectSandboxes(*selector) : ListSandboxes();
  if (!sandboxes.ok()) return Fail(sandboxes.status());
  ConnectionList refused;
  const std::vector<Reply> replies = Ask(*sandboxes, request, [&](Json& answer) {
    std::ignore = IntegerIn<uint64_t>(answer.at("generation"), "generation");
    for (const char* list : {"warnings", "not_taken_back"})
      std::ignore = answer.at(list).get<Texts>();
    refused.Take(answer);
  });
  if (selector && replies.empty()) return Fail(NoSuchSandbox(*selector));

  Json outcomes = Json::array();
  for (const Reply& reply : replies) {
    outcomes.push_back(OutcomeOf(reply));
    if (reply.answer.ok()) continue;
    Fail(Printable(absl::StrFormat("sandbox %s%s: %s", reply.sandbox,
                                   absl::IsDataLoss(reply.answer.status()) ? "" : " is unchanged",
                                   reply.answer.status().message())));
  }
  if (output == Output::kJson) {
    std::cout << R"({"version":1,"dry_run":)" << Dump(request.dry_run) << R"(,"sandboxes":)"
              << Dump(outcomes) << (request.keep ? R"(,"kept":)" : R"(,"cut":)");
    refused.PrintJson(ConnectionList::Kind::kRefused, std::cout);
    std::cout << "}\n";
  } else {
    if (refused.size() != 0) refused.PrintTable(ConnectionList::Kind::kRefused, std::cout);
    if (replies.empty()) std::cout << "No live sandboxes.\n";
    for (const Json& outcome : outcomes)
      PrintOutcome(outcome, request, refused.CountOf(outcome["sandbox"]));
  }
  return StatusAfter(replies);
}

}  // namespace rdmashim::cli
