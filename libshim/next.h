// The next definition of each function that the shim wraps: libc's, or another preloaded library's.
#pragma once

#include <dlfcn.h>
#include <sys/stat.h>
#include <sys/types.h>

#include <atomic>
#include <cstdio>

// The wrappers are all that the library exports.
#define RDMASHIM_EXPORT extern "C" [[gnu::visibility("default")]]

namespace rdmashim::shim {

template <typename Function>
class Next {
 public:
  constexpr explicit Next(const char* name) : name_(name) {}

  // Null if there is none. Works before the constructor has run.
  Function* get() {
    Function* function = function_.load(std::memory_order_relaxed);
    if (function == nullptr) [[unlikely]] {
      function = reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name_));
      function_.store(function, std::memory_order_relaxed);
    }
    return function;
  }

 private:
  const char* name_;
  std::atomic<Function*> function_ = nullptr;
};

namespace next {

inline constinit Next<int(const char*, int, ...)> open("open"), open64("open64");
inline constinit Next<int(int, const char*, int, ...)> openat("openat"), openat64("openat64");
inline constinit Next<int(const char*, int)> open_2("__open_2"), open64_2("__open64_2");
inline constinit Next<int(int, const char*, int)> openat_2("__openat_2"),
    openat64_2("__openat64_2");
inline constinit Next<int(const char*, mode_t)> creat("creat"), creat64("creat64");
inline constinit Next<FILE*(const char*, const char*)> fopen("fopen"), fopen64("fopen64");
inline constinit Next<int(int, unsigned long, ...)> ioctl("ioctl");
inline constinit Next<ssize_t(int, const void*, size_t)> write("write");
inline constinit Next<int(int)> close("close");
inline constinit Next<int(int, int)> dup2("dup2");
inline constinit Next<int(int, int, int)> dup3("dup3");

// Not in every glibc.
inline constinit Next<int(unsigned, unsigned, int)> close_range("close_range");
inline constinit Next<void(int)> closefrom("closefrom");
inline constinit Next<int(const char*, void*)> stat("stat"), stat64("stat64");
inline constinit Next<int(int, const char*, void*)> xstat("__xstat"), xstat64("__xstat64");

// dlsym is not safe in a signal handler, and resets dlerror. So whatever such code may call is
// looked up at the start. A look-up that fails allocates, so the rest wait for their first use.
inline void ResolveAll() {
  [](auto&... functions) { (functions.get(), ...); }(
      open, open64, openat, openat64, open_2, open64_2, openat_2, openat64_2, creat, creat64, fopen,
      fopen64, ioctl, write, close, dup2, dup3);
#if __GLIBC_PREREQ(2, 34)
  [](auto&... functions) { (functions.get(), ...); }(close_range, closefrom, stat, stat64);
#endif
}

}  // namespace next
}  // namespace rdmashim::shim
