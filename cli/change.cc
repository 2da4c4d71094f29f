#include "cli/change.h"

#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/failure.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "cli/connection_list.h"
#include "policy/cut.h"
#include "policy/reader.h"

namespace rdmashim::cli {
namespace {

using Action = control::ChangeRequest::Action;

// With the caller's rights, and before any broker is asked.
absl::Status CompleteRequest(const std::string& file, control::ChangeRequest& request) {
  if (request.reason.size() > request.kLongestReason) {
    return absl::InvalidArgumentError(
        absl::StrCat("--reason has more than ", request.kLongestReason, " bytes; shorten it"));
  }
  if (file.empty()) return policy::ParseCutPeers(request.peers).status();
  ASSIGN_OR_RETURN(request.own, policy::PolicyText::Read(file));
  if (!file.starts_with('/')) request.own->path = request.own->folder + "/" + file;
  return policy::ParsePolicy(request.own->text, file).status();
}

Json OutcomeOf(const control::Reply& reply) {
  Json outcome = {{"sandbox", reply.entry.sandbox}};
  outcome.update(reply.entry.owner);
  if (!reply.answer.ok()) {
    outcome["error"] = std::string(reply.answer.status().message());
    return outcome;
  }
  const auto& changed = std::get<control::Changed>(*reply.answer);
  outcome.update({{"generation", changed.generation},
                  {"changed_files", changed.changed_files},
                  {"unread_files", changed.unread_files},
                  {"is_cut", changed.is_cut},
                  {"not_taken_back", changed.not_taken_back},
                  {"warnings", changed.warnings}});
  return outcome;
}

std::string Headline(const control::Changed& changed, const control::ChangeRequest& request) {
  if (request.action == Action::kUncut && request.dry_run)
    return changed.is_cut ? "some peers would still be cut" : "no cut would be left";
  if (request.action == Action::kUncut)
    return changed.is_cut ? "some peers are still cut" : "no cut is left";
  const size_t count = changed.refused.size();
  std::string ended =
      absl::StrFormat("%d connection%s %s%s", count, count == 1 ? "" : "s",
                      request.dry_run ? "would be " : "", request.keep ? "kept against it" : "cut");
  if (request.dry_run || request.action == Action::kCut) return ended;
  return (changed.changed_files.empty() ? "the policy is as it was; "
                                        : "the policy has changed; ") +
         ended;
}

void PrintOutcome(const control::Reply& reply, const control::ChangeRequest& request) {
  const auto& changed = std::get<control::Changed>(*reply.answer);
  std::cout << TitleOf(reply.entry) << ": " << (request.dry_run ? "nothing has changed; " : "")
            << Headline(changed, request) << '\n';
  const auto list = [](const char* head, const control::Texts& texts, const char* tail = "") {
    for (const std::string& text : texts)
      std::cout << "  " << head << Printable(text) << tail << '\n';
  };
  list(request.dry_run ? "would change: " : "changed: ", changed.changed_files);
  list("not read again: ", changed.unread_files,
       "; give the file to `apply` if you have edited it");
  if (request.action == Action::kApply && changed.is_cut)
    std::cout << "  note: it stays cut until `rdmashim uncut`\n";
  list("note: ", changed.warnings);
  list("not taken back: ", changed.not_taken_back);
}

}  // namespace

int Change(const Asker& ask, const std::optional<std::string>& selector, const std::string& file,
           control::ChangeRequest request, Output output) {
  if (const absl::Status status = CompleteRequest(file, request); !status.ok()) return Fail(status);
  const absl::StatusOr<Answers> answers = ask(selector, request);
  if (!answers.ok()) {
    Fail(answers.status());
    return absl::IsDataLoss(answers.status()) ? 1 : kFailureStatus;
  }
  const std::vector<control::Reply>& replies = answers->replies;
  const std::vector<MissedNode>& missed_nodes = answers->missed_nodes;

  ConnectionList refused;
  ConnectionList old_paths;
  bool whole = missed_nodes.empty();
  for (const control::Reply& reply : replies) {
    const auto* changed = reply.answer.ok() ? &std::get<control::Changed>(*reply.answer) : nullptr;
    whole &= changed != nullptr && changed->not_taken_back.empty();
    if (changed != nullptr) {
      refused.Add(reply.entry, changed->refused);
      old_paths.Add(reply.entry, changed->old_paths);
    } else {
      Fail(TitleOf(reply.entry) +
           Printable(absl::StrCat(reply.may_have_changed() ? "" : " is unchanged", ": ",
                                  reply.answer.status().message())));
    }
  }
  for (const auto& [name, error, may_have_changed] : missed_nodes) {
    Fail(Printable(absl::StrCat(
        "node ", name, may_have_changed ? " may have changed: " : " is unchanged: ", error)));
  }
  if (output == Output::kJson) {
    Json report = {{"version", 1}, {"dry_run", request.dry_run}, {"sandboxes", Json::array()}};
    for (const control::Reply& reply : replies) report["sandboxes"].push_back(OutcomeOf(reply));
    answers->AddMissed(report);
    refused.PrintJson(report, request.keep ? "kept" : "cut", ConnectionList::Kind::kRefused,
                      {"old_paths", request.action == Action::kApply ? &old_paths : nullptr});
  } else {
    if (!refused.empty()) refused.PrintTable(ConnectionList::Kind::kRefused);
    if (!old_paths.empty()) {
      std::cout << "These connections keep paths that [rdma.set] would now change:\n";
      old_paths.PrintTable(ConnectionList::Kind::kRefused);
    }
    if (replies.empty() && whole) std::cout << "No live sandboxes.\n";
    for (const control::Reply& reply : replies) {
      if (reply.answer.ok()) PrintOutcome(reply, request);
    }
  }
  if (whole) return 0;
  const bool may_have_changed = std::ranges::any_of(replies, &control::Reply::may_have_changed) ||
                                std::ranges::any_of(missed_nodes, &MissedNode::may_have_changed);
  return may_have_changed ? 1 : kFailureStatus;
}

}  // namespace rdmashim::cli
