#pragma once

namespace rdmashim {

// Tells the core that this loop only waits, so that it favours its other hardware thread.
inline void PauseSpinning() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

}  // namespace rdmashim
