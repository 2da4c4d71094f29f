#include "libshim/next.h"

#include <gnu/libc-version.h>

#include <cerrno>

#include "libshim/old_glibc.h"

// The linker's names for the ends of the section.
// NOLINTBEGIN(modernize-avoid-c-arrays)
extern "C" [[gnu::visibility("hidden")]] rdmashim::shim::Symbol __start_rdmashim_next[];
extern "C" [[gnu::visibility("hidden")]] rdmashim::shim::Symbol __stop_rdmashim_next[];
// NOLINTEND(modernize-avoid-c-arrays)

namespace rdmashim::shim {
namespace {

int RunningGlibc() {
  const char* digit = gnu_get_libc_version() + 2;  // after "2."
  int minor = 0;
  for (; *digit >= '0' && *digit <= '9'; ++digit) minor = minor * 10 + (*digit - '0');
  return minor;
}

}  // namespace

void* Symbol::Resolve() {
  // A look-up that fails would allocate.
  const int running = RunningGlibc();
  if (running < glibc_.since || running > glibc_.until) return nullptr;
  const int saved = errno;
  void* const found = glibc_.version == nullptr ? dlsym(RTLD_NEXT, name_)
                                                : dlvsym(RTLD_NEXT, name_, glibc_.version);
  errno = saved;
  address_.store(found, std::memory_order_relaxed);
  return found;
}

void Symbol::ResolveAll() {
  for (Symbol* symbol = __start_rdmashim_next; symbol != __stop_rdmashim_next; ++symbol) {
    symbol->address();
  }
}

}  // namespace rdmashim::shim
