// What a broker needs to run under ThreadSanitizer.
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "absl/status/status.h"

// Abseil is built without the sanitizer, which so misses the guard of its table of errno texts, and
// takes the table's first use by two threads for a race. This fills it before any thread starts.
[[gnu::constructor]] static void FillErrnoTexts() { absl::ErrnoToStatus(ENOENT, "").IgnoreError(); }

// It gets none of the program's environment, so its options are built in.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_options() {
  return "halt_on_error=1 report_thread_leaks=0";
}

// UniqueFd closes by system call. Unless the sanitizer sees that, it takes each reuse of an fd's
// number for a race.
extern "C" long __real_syscall(long number, ...);
extern "C" long __wrap_syscall(long number, long a, long b, long c, long d, long e, long f) {
  return number == SYS_close ? close(static_cast<int>(a))
                             : __real_syscall(number, a, b, c, d, e, f);
}

// The sanitizer takes every clone for a fork, and would reset the state that RunInCgroup's child
// shares with the broker.
extern "C" int __clone(int (*run)(void*), void* stack, int flags, void* argument, ...);
extern "C" int __wrap_clone(int (*run)(void*), void* stack, int flags, void* argument) {
  return __clone(run, stack, flags, argument);
}
