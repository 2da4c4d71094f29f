// Running stock client and server programs.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tests/support/launch.h"

namespace rdmashim::test {

using Words = std::vector<std::string>;

Words Join(Words first, const Words& second);

// Whether something listens on this port, of TCP or of rdma_cm.
bool IsListening(uint16_t port);

struct Pair {
  Outcome server;
  Outcome client;
};

// Starts the server, waits until it listens on `port`, and runs the client. If the client fails,
// the server is ended. A perftest that could not time the CPU's clock is run again.
Pair RunPair(const Launch& server, const Launch& client, uint16_t port);

// A port that no earlier test has left in TIME_WAIT.
uint16_t FreshPort();

// The packets that rxe0 and rxe1 have received.
long ReceivedPackets();

}  // namespace rdmashim::test
