#include "tests/guest/stock.h"

#include <gtest/gtest.h>

#include <csignal>
#include <regex>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"

namespace rdmashim::test {
namespace {

// After its transfer perftest times the CPU's clock, and gives up if it is preempted meanwhile.
bool LostItsClock(const Outcome& outcome) {
  return absl::StrContains(outcome.err, "Correlation coefficient r^2");
}

}  // namespace

Words Join(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

bool IsListening(uint16_t port) {
  const std::string sockets = ReadFile("/proc/net/tcp") + ReadFile("/proc/net/tcp6");
  for (const int zeros : {8, 32}) {
    const std::string entry = absl::StrFormat(":%04X %s:0000 0A", port, std::string(zeros, '0'));
    if (absl::StrContains(sockets, entry)) return true;
  }
  const std::string ids = Shell("rdma resource show cm_id");
  return std::regex_search(ids,
                           std::regex(absl::StrFormat("state LISTEN.* src-addr \\S*:%d\\b", port)));
}

Pair RunPair(const Launch& server, const Launch& client, uint16_t port) {
  for (int tries = 1;; ++tries) {
    Child serving(server);
    EXPECT_TRUE(Eventually([&] { return IsListening(port); }));
    const Outcome asked = Execute(client);
    // SIGKILL would leave a runtime's container in the way of the next try.
    if (asked.status != 0) kill(serving.pid(), LostItsClock(asked) ? SIGTERM : SIGKILL);
    Pair pair = {serving.Wait(), asked};
    const bool lost_clock = LostItsClock(pair.client) || LostItsClock(pair.server);
    // Another try would hide that.
    const bool refused = absl::StrContains(pair.client.err + pair.server.err, "rdmashim: refused");
    if (tries == 3 || !lost_clock || refused) return pair;
  }
}

uint16_t FreshPort() {
  static int taken = 0;
  return static_cast<uint16_t>(10000 + (getpid() * 8 + taken++) % 20000);
}

long ReceivedPackets() {
  std::this_thread::sleep_for(std::chrono::milliseconds(50));  // the kernel caches the counters
  long packets = 0;
  for (const std::string device : {"rxe0", "rxe1"}) {
    packets +=
        std::stol(ReadFile("/sys/class/infiniband/" + device + "/ports/1/hw_counters/rcvd_pkts"));
  }
  return packets;
}

}  // namespace rdmashim::test
