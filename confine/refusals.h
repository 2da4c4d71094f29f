// The calls that the filter traps only so that the broker can say why they fail. None is ever let
// go on, and with a dead broker each fails with ENOSYS.
#pragma once

#include <linux/seccomp.h>

namespace rdmashim::confine {

struct Refusal {
  const char* command;
  int error;
  const char* reason;
};

// Null if the call was trapped for another purpose.
const Refusal* RefusalOf(const seccomp_data& call);

}  // namespace rdmashim::confine
