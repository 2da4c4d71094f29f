// The bounds of links. docs/agent.md lists them; only tests change them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/time/time.h"

namespace rdmashim::agent {

struct LinkLimits {
  absl::Duration opening = absl::Seconds(10);  // to find the address, connect and shake hands
  absl::Duration quiet = absl::Seconds(4);     // after which a caller that waits sends a ping
  absl::Duration pong = absl::Seconds(6);      // within which something must then come
  absl::Duration idle = absl::Minutes(5);

  // Connections that have not shown the key.
  size_t strangers = 128;
  size_t strangers_of_one_address = 32;
  // Those that have, and are in the rest of their handshake.
  size_t handshakes = 2048;
  size_t links = 16384;  // in each direction

  // For each link.
  size_t calls = 16384;
  size_t unsent_bytes = 128 << 20;
};

struct LinkCounts {
  uint64_t outgoing = 0;  // open now
  uint64_t incoming = 0;
  // These only rise.
  uint64_t calls = 0;
  uint64_t failed_calls = 0;        // that got no answer
  uint64_t failed_links = 0;        // outgoing ones that could not be made, or broke under a call
  uint64_t refused_handshakes = 0;  // incoming connections that never became a link
};

}  // namespace rdmashim::agent
