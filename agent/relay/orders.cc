#include "agent/relay/orders.h"

#include <sys/mman.h>

#include "absl/strings/str_cat.h"
#include "agent/relay/turns.h"
#include "base/capture.h"
#include "base/files.h"
#include "relay/messages.h"

namespace rdmashim::agent {
namespace {

// A tenant may ask from more than one node.
constexpr size_t kOrdersOfOneTenant = 4;

std::string CarryOut(const std::string& command, const relay::Order& order) {
  const UniqueFd file(memfd_create("order", MFD_CLOEXEC));
  if (!file || !WriteAll(file.get(), relay::Encode(order)))
    return relay::Encode(relay::FailureOf(absl::ErrnoToStatus(errno, "its agent has no memory")));
  Captured done =
      Capture({command, "relayed", absl::StrCat("/proc/", getpid(), "/fd/", file.get())},
              absl::Milliseconds(order.patience_ms));
  if (done.status == 0) return std::move(done.out);
  return relay::Encode(relay::FailureOf(done.Output().status(), true));
}

}  // namespace

void ServeOrders(Loop& loop, Links& links, const std::string& command) {
  const auto turns = std::make_shared<Turns>(kOrdersOfOneTenant);
  links.Serve(Service::kCommands, [&loop, command, turns](std::string_view bytes,
                                                          const Done<std::string>& answer) {
    const auto refuse = [&](std::string why) {
      answer(relay::Encode(relay::Failure{std::move(why)}));
    };
    relay::Message request = relay::Decode(bytes);
    if (std::holds_alternative<relay::Hello>(request))
      return answer(relay::Encode(relay::Ticket{absl::ToUnixMillis(loop.Now())}));
    auto* const order = std::get_if<relay::Order>(&request);
    if (order == nullptr) return refuse(relay::AsFailure(request).text);
    if (absl::AbsDuration(loop.Now() - absl::FromUnixMillis(order->ticket.issued_ms)) > kTicketLife)
      return refuse("the command came too late, as an agent was held up; run it again");
    absl::StatusOr<Turns::Turn> turn =
        order->command.is_change
            ? Turns::Turn()
            : turns->Take(TenantOf(order->caller.uid, order->command.scope.space));
    if (!turn.ok()) return refuse(std::string(turn.status().message()));
    const auto result = std::make_shared<std::string>();
    loop.Offload(
        [result, command, order = std::move(*order), turn = *std::move(turn)]() mutable {
          *result = CarryOut(command, order);
          turn.reset();
        },
        [result, answer] { answer(std::move(*result)); });
  });
}

}  // namespace rdmashim::agent
