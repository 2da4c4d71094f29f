// The other agents of bench/idle_agent.py.
//
//   links hold KEY COUNT   opens so many links to the agent on this machine, each to an address of
//                          its own in 127.1.0.0/16. It prints a line, and keeps them until killed.
//   links trips BATCH      prints the nanoseconds of one call between two processes, with so many
//                          made together

#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "agent/link/tls_links.h"

namespace rdmashim::agent {
namespace {

constexpr absl::Duration kPatience = absl::Minutes(1);

void Hold(const std::string& key_file, int count) {
  IoLoop loop;
  // This one process does the work of all the callers, and opens every link at once.
  const LinkLimits limits = {.opening = kPatience, .pong = kPatience};
  const auto links =
      TlsLinks::Listen(loop, {"127.0.0.1", 0}, ReadKeyFile(key_file).value(), limits).value();
  int answered = 0;
  std::vector<bool> has_answered(count);
  std::function<void(int)> greet = [&](int index) {
    const auto take = [&, index](const absl::StatusOr<std::string>& answer) {
      // The agent's own complaint about the empty request shows that the link is open.
      if (absl::IsUnavailable(answer.status()) || absl::IsDeadlineExceeded(answer.status()))
        std::ignore = answer.value();
      if (!has_answered[index] && ++answered == count)
        std::cout << links->counts().outgoing << '\n' << std::flush;
      has_answered[index] = true;
      // As often as an agent that waits for news sends a ping.
      loop.After(limits.quiet, [&, index] { greet(index); });
    };
    links->Call(absl::StrCat("127.1.", index / 250, ".", index % 250 + 1), Service::kPeers, "",
                kPatience, take);
  };
  for (int index = 0; index < count; ++index) greet(index);
  loop.Run();
}

void Trips(int batch) {
  constexpr int kRounds = 2000;
  const SiteKeys keys = {NewKey().value()};
  const Endpoint far = {"127.0.0.1", kLinkPort + 1};
  const bool is_far = fork() == 0;
  IoLoop loop;
  const auto links = TlsLinks::Listen(loop, is_far ? far : Endpoint{"127.0.0.1", 0}, keys).value();
  if (is_far) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    links->Serve(Service::kPeers, [](std::string_view request, const Done<std::string>& answer) {
      answer(std::string(request));
    });
    return loop.Run();
  }
  const std::string endpoint = far.Text();
  const std::string request(128, 'x');
  int answered = 0;
  absl::Time start;
  std::function<void()> round = [&] {
    if (answered == batch) start = loop.Now();  // the first round has made the link
    if (answered == batch * (kRounds + 1)) return loop.Stop();
    for (int i = 0; i < batch; ++i) {
      links->Call(endpoint, Service::kPeers, request, kPatience, [&](const auto& answer) {
        std::ignore = answer.value();
        if (++answered % batch == 0) round();
      });
    }
  };
  loop.After(absl::Seconds(1), round);
  loop.Run();
  std::cout << absl::ToInt64Nanoseconds(loop.Now() - start) / kRounds / batch << "\n";
}

}  // namespace
}  // namespace rdmashim::agent

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const rlimit fds = {4096, 4096};
  setrlimit(RLIMIT_NOFILE, &fds);
  if (words.at(0) == "hold") {
    rdmashim::agent::Hold(words.at(1), std::stoi(words.at(2)));
  } else {
    rdmashim::agent::Trips(std::stoi(words.at(1)));
  }
} catch (const std::exception& error) {
  std::cerr << "links: " << error.what() << "\n";
  return 1;
}
