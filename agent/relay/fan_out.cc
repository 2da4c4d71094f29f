#include "agent/relay/fan_out.h"

#include <future>

#include "absl/strings/str_cat.h"
#include "agent/relay/turns.h"

namespace rdmashim::agent {
namespace {

// Of all the nodes' answers to one command, which are held until the last has come.
constexpr size_t kMostBytesForTenant = 16 << 20;
constexpr size_t kMostBytesForOperator = 128 << 20;
constexpr size_t kMostBytesOfNode = 8 << 20;

constexpr absl::Duration kTimeToGreet = absl::Seconds(5);
constexpr absl::Duration kTimeForEachLink = absl::Milliseconds(5);
constexpr absl::Duration kTimeToLook = absl::Seconds(40);

// One command on its way to its nodes. For the loop's thread.
class Round : public std::enable_shared_from_this<Round> {
 public:
  Round(Links& links, relay::Order order, std::vector<Target> targets)
      : links_(links), order_(std::move(order)), targets_(std::move(targets)) {}

  std::future<relay::Report> Outcome() { return outcome_.get_future(); }

  // A node that misses the greeting has been told nothing, and so is known to be unchanged.
  void Begin() {
    const absl::Duration patience = kTimeToGreet + targets_.size() * kTimeForEachLink;
    for (const Target& target : targets_) {
      links_.Call(target.endpoint, Service::kCommands, relay::Encode(relay::Hello()), patience,
                  [self = shared_from_this(), &target](const absl::StatusOr<std::string>& answer) {
                    self->Send(target, answer);
                  });
    }
  }

 private:
  void Send(const Target& target, const absl::StatusOr<std::string>& greeting) {
    if (!greeting.ok()) return End(target, Silence(greeting.status(), false));
    const relay::Message ticket = relay::Decode(*greeting);
    if (!std::holds_alternative<relay::Ticket>(ticket))
      return End(target, relay::Encode(relay::Failure{relay::AsFailure(ticket).text}));
    order_.ticket = std::get<relay::Ticket>(ticket);
    order_.command.scope.pods = target.pods;
    links_.Call(target.endpoint, Service::kCommands, relay::Encode(order_),
                absl::Milliseconds(order_.patience_ms) + kTimeToGreet,
                [self = shared_from_this(), &target](absl::StatusOr<std::string> answer) {
                  self->End(target,
                            answer.ok() ? *std::move(answer) : Silence(answer.status(), true));
                });
  }

  static std::string Silence(const absl::Status& why, bool has_order) {
    return relay::Encode(relay::Failure{
        absl::StrCat(why.message(), "; see that it runs, and run this again"), has_order});
  }

  void End(const Target& target, std::string answer) {
    report_.parts.push_back({target.node, std::move(answer)});
    if (report_.parts.size() == targets_.size()) outcome_.set_value(std::move(report_));
  }

  Links& links_;
  relay::Order order_;
  const std::vector<Target> targets_;
  relay::Report report_;
  std::promise<relay::Report> outcome_;
};

}  // namespace

relay::Message FanOut::Perform(relay::Caller caller, relay::Command command) const {
  absl::StatusOr<std::vector<Target>> targets = find_(command.scope, caller.uid);
  if (!targets.ok()) return relay::FailureOf(targets.status());
  if (targets->empty()) return relay::Report();
  const bool is_tenants = !command.is_change && !TenantOf(caller.uid, command.scope.space).empty();
  const size_t share = (is_tenants ? kMostBytesForTenant : kMostBytesForOperator) / targets->size();
  if (command.request.size() > share) {
    return relay::Failure{absl::StrCat("a request for ", targets->size(), " nodes may have ", share,
                                       " bytes; shorten it, or select fewer sandboxes")};
  }
  const absl::Duration patience =
      command.is_change
          ? longest_
          : std::min(longest_, kTimeToLook + absl::Milliseconds(command.measuring_ms));
  relay::Order order = {.caller = std::move(caller),
                        .command = std::move(command),
                        .patience_ms = static_cast<uint32_t>(absl::ToInt64Milliseconds(patience)),
                        .most_bytes = std::min(share, kMostBytesOfNode)};
  const auto round = std::make_shared<Round>(links_, std::move(order), *std::move(targets));
  std::future<relay::Report> report = round->Outcome();
  loop_.Post([round] { round->Begin(); });
  return report.get();
}

}  // namespace rdmashim::agent
