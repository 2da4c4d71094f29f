#pragma once

#include <memory>

#include "agent/link/io_loop.h"

namespace rdmashim::agent {

// Returns whether it came to hold in time.
inline bool RunUntil(IoLoop& loop, const std::function<bool()>& holds,
                     absl::Duration patience = absl::Seconds(60)) {
  for (const absl::Time end = loop.Now() + patience; !holds();) {
    if (loop.Now() > end) return false;
    loop.After(absl::Milliseconds(1), [&] { loop.Stop(); });
    loop.Run();
  }
  return true;
}

inline void RunFor(IoLoop& loop, absl::Duration time) {
  loop.After(time, [&] { loop.Stop(); });
  loop.Run();
}

}  // namespace rdmashim::agent
