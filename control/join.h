// A process's side of joining a sandbox, whoever has started the broker. It needs only libc.
#pragma once

#include <sys/types.h>

#include <climits>

#include "control/wire.h"
#include "protocol/handshake.h"

namespace rdmashim::control {

struct Offer {
  uint16_t shim_protocol;  // the broker's protocol::kVersion
  bool voluntary;          // the process gives up its privileges too
  uint64_t label;          // for a voluntary sandbox; see label.h
  protocol::Confinement confinement;
  std::array<char, PATH_MAX> shim;  // for a task, the library to preload
};

// Each returns false with the reason in `error`, which is `if_silent` if no broker answers.
class Joiner {
 public:
  Joiner(int link, const char* if_silent, Text& error)
      : link_(link), if_silent_(if_silent), error_(error) {}

  bool ReceiveOffer(Offer& offer);
  // Puts this process under the filter, and hands the listener to the broker.
  bool Accept(const Offer& offer);
  // Returns once the broker serves that listener. Only a container's hook names a process.
  bool Begin(pid_t process = 0);

 private:
  const int link_;
  const char* const if_silent_;
  Text& error_;
  UniqueFd ruleset_;
};

}  // namespace rdmashim::control
