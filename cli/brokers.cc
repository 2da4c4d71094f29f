#include "cli/brokers.h"

#include <sys/socket.h>

#include <atomic>
#include <set>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/capabilities.h"
#include "base/fd_passing.h"
#include "base/files.h"
#include "base/log.h"
#include "base/printable.h"
#include "control/outside_proof.h"
#include "control/status_report.h"

namespace rdmashim::cli {
namespace {

using control::ControlRequest;
using AnswerCheck = std::function<void(Json&)>;

absl::Status NoProperAnswer(pid_t broker) {
  return absl::UnavailableError(
      absl::StrCat("no proper answer from the broker with pid ", broker, "; it may be stopped"));
}

// Nothing if the broker has nothing to say to this caller.
std::optional<absl::StatusOr<std::string>> ReadAnswer(const UniqueFd& link, pid_t broker,
                                                      const ControlRequest& request) {
  const size_t most = request.command == ControlRequest::Command::kStatus ? 1 << 17 : 64 << 20;
  const auto patience = control::kControlPatience + std::chrono::milliseconds(request.interval_ms);
  std::string text;
  bool whole = control::ReadToEnd(link, patience, most, text);
  if (!whole && request.Changes()) {
    // From here on the broker cannot confirm. If it just has, this reads that.
    if (text.empty()) shutdown(link.get(), SHUT_RD);
    // On hardware each QP takes a firmware command.
    whole = control::ReadToEnd(link, std::chrono::minutes(2), most, text) && !text.empty();
  }
  if (text.starts_with(' ') && !request.dry_run && (!whole || !text.ends_with('}'))) {
    return absl::DataLossError(
        "it has begun the change, and has not said how that ended; run this again");
  }
  if (!whole) return NoProperAnswer(broker);
  if (text.empty()) return std::nullopt;
  return text;
}

absl::StatusOr<Json> ParseAnswer(const std::string& text, const std::string& sandbox,
                                 const ucred& broker, const AnswerCheck& check) try {
  Json answer = ParseShallow(text);
  if (!answer.is_object()) return NoProperAnswer(broker.pid);
  if (answer.contains("error"))
    return absl::FailedPreconditionError(answer["error"].get<std::string>());
  // From the kernel, as the answer could lie about them.
  answer["sandbox"] = sandbox;
  answer["uid"] = broker.uid;
  answer["broker_pid"] = broker.pid;
  // Only an engine can say whose it is, and its brokers are root's.
  for (const char* field : control::kOwnerFields) {
    if (broker.uid != 0) answer.erase(field);
    if (answer.contains(field)) std::ignore = answer[field].get<std::string>();
  }
  check(answer);
  return answer;
} catch (const Json::exception&) {
  return NoProperAnswer(broker.pid);
}

std::optional<absl::StatusOr<Json>> AskOne(const std::string& sandbox,
                                           const ControlRequest& request,
                                           const AnswerCheck& check) {
  UniqueFd link = control::ConnectTo(control::kControlSocketPrefix, sandbox);
  if (!link && errno == EAGAIN)
    return absl::UnavailableError("its broker takes no more calls; it may be stopped");
  const bool takes_requests = static_cast<bool>(link);
  if (!takes_requests) link = control::ConnectTo(control::kStatusSocketPrefix, sandbox);
  const ucred broker = PeerOf(link.get());
  if (!link || (geteuid() != 0 && broker.uid != geteuid() && broker.uid != 0)) return std::nullopt;

  const std::string encoded = control::EncodeRequest(request);
  const auto send = [&](int proof) { control::SendRequest(link, encoded, proof); };
  // Root may be a tenant in a container. Only root's broker can tell by the capability.
  const bool may_seem_tenant =
      geteuid() == 0 &&
      (broker.uid != 0 || (EffectiveCapabilities() & CapabilityBit(CAP_SYS_ADMIN)) == 0);
  std::optional<control::ProvingChild> child;
  if (takes_requests && (request.Changes() || may_seem_tenant)) {
    child.emplace(sandbox, send, link.get());
  } else if (takes_requests) {
    send(-1);
  }
  const std::optional<absl::StatusOr<std::string>> text = ReadAnswer(link, broker.pid, request);
  if (!text) return std::nullopt;
  if (!text->ok()) return text->status();
  if (!takes_requests && request.command > ControlRequest::Command::kTraffic) {
    return absl::UnimplementedError("an earlier release started it; start it again to use this");
  }
  return ParseAnswer(**text, sandbox, broker, check);
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ListSandboxes() {
  const absl::StatusOr<std::string> table = ReadWholeFile("/proc/net/unix");
  if (!table.ok()) return table.status();
  std::set<std::string> ids;
  const std::string marker = " @" + std::string(control::kStatusSocketPrefix);
  for (const absl::string_view line : absl::StrSplit(*table, '\n')) {
    if (const size_t at = line.find(marker); at != absl::string_view::npos) {
      ids.emplace(line.substr(at + marker.size()));
    }
  }
  return std::vector(ids.begin(), ids.end());
}

std::vector<Reply> Ask(const std::vector<std::string>& sandboxes, const ControlRequest& request,
                       const AnswerCheck& check) {
  std::vector<std::optional<absl::StatusOr<Json>>> answers(sandboxes.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = 0; (i = next++) < sandboxes.size();)
      answers[i] = AskOne(sandboxes[i], request, check);
  };
  {
    constexpr size_t kMostAtOnce = 128;
    std::vector<std::jthread> helpers;
    while (helpers.size() + 1 < std::min(sandboxes.size(), kMostAtOnce)) helpers.emplace_back(work);
    work();
  }
  std::vector<Reply> replies;
  for (size_t i = 0; i < sandboxes.size(); ++i) {
    if (answers[i]) replies.push_back({sandboxes[i], *std::move(answers[i])});
  }
  return replies;
}

absl::StatusOr<std::vector<Reply>> AskAllForStatus(const ControlRequest& request) {
  const absl::StatusOr<std::vector<std::string>> sandboxes = ListSandboxes();
  if (!sandboxes.ok()) return sandboxes.status();
  return Ask(*sandboxes, request, control::CheckStatus);
}

Json AnswersOf(std::vector<Reply> replies) {
  Json answers = Json::array();
  for (Reply& reply : replies) {
    if (reply.answer.ok()) {
      answers.push_back(*std::move(reply.answer));
    } else {
      Log(LogLevel::kWarn, Printable(absl::StrCat("sandbox ", reply.sandbox, ": ",
                                                  reply.answer.status().message())));
    }
  }
  return answers;
}

std::vector<std::string> Unanswered(const std::vector<Reply>& replies) {
  std::vector<std::string> ids;
  for (const Reply& reply : replies) {
    if (!reply.answer.ok()) ids.push_back(reply.sandbox);
  }
  return ids;
}

}  // namespace rdmashim::cli
