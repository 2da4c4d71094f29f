#include "tests/guest/outside.h"

#include <sys/socket.h>

#include "absl/strings/escaping.h"
#include "base/files.h"
#include "base/unix_socket.h"
#include "tests/guest/fixture.h"

namespace rdmashim::test {
namespace {

UniqueFd OutsideSocket(SocketEnd end) {
  return UnixSocket(SOCK_STREAM, '\0' + std::string("rdmashim-test-outside"), end);
}

void SendWhole(const UniqueFd& link, const Json& message) {
  WriteAll(link.get(), message.dump());
  shutdown(link.get(), SHUT_WR);
}

Json ReceiveWhole(const UniqueFd& link) {
  std::string text;
  std::array<char, 4096> chunk{};
  for (ssize_t size = 0;
       (size = TEMP_FAILURE_RETRY(read(link.get(), chunk.data(), chunk.size()))) > 0;)
    text.append(chunk.data(), static_cast<size_t>(size));
  return Json::parse(text);
}

}  // namespace

Outside::Outside() {
  if (!GuestTest::IsOuter()) return;
  server_ = OutsideSocket(SocketEnd::kListening);
  thread_ = std::jthread([this] {
    while (const UniqueFd link{accept4(server_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
      const Json request = ReceiveWhole(link);
      const Outcome outcome =
          Execute({.argv = request["argv"], .mode = Mode::kNative, .user = request["user"]});
      SendWhole(link, {outcome.status, absl::CEscape(outcome.out), absl::CEscape(outcome.err)});
    }
  });
}

Outside::~Outside() { shutdown(server_.get(), SHUT_RDWR); }

Outcome Outside::Run(const Words& argv, User user) {
  const UniqueFd link = OutsideSocket(SocketEnd::kConnected);
  SendWhole(link, {{"argv", argv}, {"user", user}});
  const Json answer = ReceiveWhole(link);
  Outcome outcome;
  outcome.status = answer[0];
  absl::CUnescape(answer[1].get<std::string>(), &outcome.out);
  absl::CUnescape(answer[2].get<std::string>(), &outcome.err);
  return outcome;
}

Outcome Outside::Rdmashim(const Words& arguments, User user) {
  return Run(Join({Built("rdmashim")}, arguments), user);
}

Json Outside::Report(const Words& arguments, int status) {
  const Outcome outcome = Rdmashim(Join(arguments, {"--json"}));
  EXPECT_EQ(outcome.status, status) << outcome;
  return Json::parse(outcome.out);
}

Outcome Outside::Apply(const std::string& policy, const Words& options) {
  const Scratch folder;
  return Rdmashim(Join({"apply", Self(), folder.Write("new.toml", policy)}, options));
}

int Outside::ReadyQps() {
  return std::stoi(Run({"sh", "-c", "rdma resource show qp | grep -c 'type RC state RTS'"}).out);
}

std::string Outside::Self() { return "pid:" + std::to_string(getpid()); }

User Outside::OwnUser() { return geteuid() == 0 ? User::kRoot : User::kNobody; }

}  // namespace rdmashim::test
