#include "control/client.h"

#include <poll.h>
#include <sys/resource.h>

#include <list>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/fd_passing.h"
#include "base/threads.h"
#include "control/outside_proof.h"

namespace rdmashim::control {
namespace {

// One request to one broker. It never blocks.
class Exchange {
 public:
  Exchange(Reply& reply, const Message& request, std::string_view encoded, absl::Duration patience)
      : reply_(reply), request_(request), unsent_(encoded), patience_(patience) {}

  [[nodiscard]] pollfd Wanted() const {
    return {link_.get(), static_cast<short>(unsent_.empty() ? POLLIN : POLLIN | POLLOUT), 0};
  }
  [[nodiscard]] absl::Time deadline() const { return deadline_; }

  // `events` are those that the link had at `polled`. Returns whether the reply is final.
  bool Advance(int events, absl::Time polled) {
    if (link_ && events == 0 && polled < deadline_) return false;
    // A socket that a false broker has queued on the link could linger as it is closed.
    const Interrupter interrupter;
    std::optional<absl::StatusOr<Message>> answer = Step(events, polled);
    if (!answer) return false;
    reply_.answer = *std::move(answer);
    link_ = {};
    return true;
  }

 private:
  using Outcome = std::optional<absl::StatusOr<Message>>;

  Outcome Step(int events, absl::Time polled) {
    if (!link_) return Call(polled);
    if ((events & ~POLLOUT) != 0) return Take();
    if (events != 0) return SendRest();
    // From here on the broker cannot send kCommitting, and so cannot begin. It may just have.
    if (!reply_.committing && shutdown(link_.get(), SHUT_RD) == 0) return Take();
    return Silence();
  }

  Outcome Call(absl::Time polled) {
    absl::StatusOr<UniqueFd> link = Reach(reply_.entry);
    if (absl::IsDeadlineExceeded(link.status()) && polled < deadline_) return std::nullopt;
    if (!link.ok()) return link.status();
    link_ = *std::move(link);
    const ucred broker = PeerOf(link_.get());
    reply_.broker = broker.pid;
    reply_.entry.uid = broker.uid;
    return SendRest();
  }

  // The broker's time runs from when it has been sent something, however late this process is.
  Outcome SendRest() {
    while (!unsent_.empty() && SendPart(link_.get(), unsent_)) {
    }
    deadline_ = absl::Now() + patience_;
    return std::nullopt;
  }

  Outcome Take() {
    Frame frame;
    if (!Receive(link_.get(), frame)) return Silence();
    if (frame.kind == Kind::kError) return absl::FailedPreconditionError(std::string(frame.body()));
    if (frame.kind == Kind::kChallenge && !prover_) {
      prover_.emplace(reply_.entry.sandbox, link_.get());
      return prover_->status().ok() ? SendRest() : prover_->status();
    }
    if (frame.kind == Kind::kCommitting && !std::exchange(reply_.committing, true)) {
      // On hardware each QP takes a firmware command. Another user's broker may only be stalling.
      const bool trusted = reply_.entry.uid == 0 || reply_.entry.uid == geteuid();
      deadline_ = absl::Now() + (trusted ? absl::Minutes(2) : absl::Seconds(15)) + patience_;
      return std::nullopt;
    }
    received_ += frame.body();
    if (frame.kind == Kind::kPart && frame.size == Frame::kMostBytes &&
        received_.size() < kMostMessageBytes)
      return std::nullopt;
    std::optional<Message> answer = frame.kind == Kind::kMessage ? Decode(received_) : std::nullopt;
    return answer && answer->index() == AnswerTo(request_) ? *std::move(answer) : Silence();
  }

  absl::StatusOr<Message> Silence() {
    // Only the registry can tell a sandbox that has just ended from a broker that has died.
    link_ = {};
    absl::Status status = Reach(reply_.entry).status();
    if (absl::IsNotFound(status) || absl::IsAborted(status)) return status;
    if (reply_.committing) {
      return absl::UnavailableError(
          "it has begun the change, and has not said how that ended; run this again");
    }
    return absl::UnavailableError(
        absl::StrCat("no proper answer from its broker, pid ", reply_.broker,
                     "; it may be stopped, starved or still starting, so try again"));
  }

  Reply& reply_;
  const Message& request_;
  std::string_view unsent_;
  const absl::Duration patience_;
  absl::Time deadline_ = absl::Now() + patience_;
  UniqueFd link_;
  std::optional<ProvingChild> prover_;
  std::string received_;
};

// As many as there are fds for.
size_t MostAtOnce() {
  constexpr rlim_t kSpare = 16;
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  return std::clamp<rlim_t>(files.rlim_cur, kSpare + 1, 1024) - kSpare;
}

}  // namespace

std::vector<Reply> Ask(std::vector<Entry> entries, const Message& request) {
  std::vector<Reply> replies;
  replies.reserve(entries.size());
  for (Entry& entry : entries) replies.push_back({std::move(entry)});
  const std::string encoded = Encode(request);
  const size_t most = std::min(MostAtOnce(), replies.size());
  const auto* listing = std::get_if<ConnectionsRequest>(&request);
  // The brokers may all share one core.
  const absl::Duration patience = absl::Seconds(5) + most * absl::Milliseconds(100) +
                                  absl::Milliseconds(listing == nullptr ? 0 : listing->interval_ms);
  CatchInterrupts();

  std::list<Exchange> open;
  for (auto next = replies.begin(); next != replies.end() || !open.empty();) {
    absl::Time wake = absl::InfiniteFuture();
    while (next != replies.end() && open.size() < most)
      open.emplace_back(*next++, request, encoded, patience);
    std::vector<pollfd> waits;
    for (const Exchange& one : open) {
      const bool linked = waits.emplace_back(one.Wanted()).fd >= 0;
      wake = std::min(wake, linked ? one.deadline() : absl::Now() + absl::Milliseconds(1));
    }
    const absl::Time polled = absl::Now();
    const timespec wait = absl::ToTimespec(std::max(wake - polled, absl::ZeroDuration()));
    if (ppoll(waits.data(), waits.size(), &wait, nullptr) < 0 && errno == EINTR) continue;
    auto one = open.begin();
    for (const pollfd& state : waits)
      one = one->Advance(state.revents, polled) ? open.erase(one) : std::next(one);
  }
  std::erase_if(replies, [](const Reply& one) { return absl::IsNotFound(one.answer.status()); });
  return replies;
}

}  // namespace rdmashim::control
