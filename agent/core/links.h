// Calls between agents. An endpoint is HOST:PORT, or [ADDRESS]:PORT for IPv6.
#pragma once

#include <cstdint>
#include <string>

#include "agent/core/loop.h"

namespace rdmashim::agent {

enum class Service : uint8_t { kPeers, kCommands, kCount };

// For the loop's thread only. Both ends of a link have proved that they hold the site's key.
class Links {
 public:
  // It may keep `answer` for minutes. One that comes after its caller has gone is dropped.
  using Handler = std::function<void(std::string_view request, Done<std::string> answer)>;

  virtual ~Links() = default;

  virtual void Serve(Service service, Handler handler) = 0;

  // Calls to one endpoint share a lasting link, go out together if they are made together, and are
  // answered in any order. `done` never runs before this returns. It gets Unavailable as soon as
  // the link cannot be made or has broken, and DeadlineExceeded after `patience`.
  virtual void Call(const std::string& endpoint, Service service, std::string request,
                    absl::Duration patience, Done<std::string> done) = 0;

  // Where this agent listens.
  [[nodiscard]] virtual const std::string& endpoint() const = 0;
};

}  // namespace rdmashim::agent
