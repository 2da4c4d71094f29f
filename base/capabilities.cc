#include "base/capabilities.h"

#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>

namespace rdmashim {
namespace {

struct Sets {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> halves{};

  bool Get() { return syscall(SYS_capget, &header, halves.data()) == 0; }
  bool Set() { return syscall(SYS_capset, &header, halves.data()) == 0; }
};

}  // namespace

uint64_t EffectiveCapabilities() noexcept {
  Sets sets;
  sets.Get();
  return uint64_t{sets.halves[1].effective} << 32 | sets.halves[0].effective;
}

bool DropCapabilities(uint64_t capabilities) {
  Sets sets;
  if (!sets.Get()) return false;
  if ((sets.halves[0].effective & CapabilityBit(CAP_SETPCAP)) != 0) {
    for (int capability = 0; capability < 64; ++capability) {
      if ((capabilities & CapabilityBit(capability)) != 0) {
        syscall(SYS_prctl, PR_CAPBSET_DROP, static_cast<long>(capability));
      }
    }
  }
  for (__user_cap_data_struct& half : sets.halves) {
    const auto keep = static_cast<uint32_t>(~capabilities);
    half = {half.effective & keep, half.permitted & keep, half.inheritable & keep};
    capabilities >>= 32;
  }
  return sets.Set();  // the ambient set follows
}

}  // namespace rdmashim
