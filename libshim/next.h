// The next definition of each function that the shim wraps: libc's, or another preloaded library's.
#pragma once

#include <atomic>
#include <cstdint>

namespace rdmashim::shim {

// Which releases of glibc, by minor version, have a function.
struct Glibc {
  uint8_t since = 0;
  uint8_t until = UINT8_MAX;
  // Where there are several versions, dlsym may find the oldest.
  const char* version = nullptr;
};

class alignas(32) Symbol {
 public:
  constexpr explicit Symbol(const char* name, Glibc glibc = {}) : name_(name), glibc_(glibc) {}

  // dlsym is not safe in a signal handler or inside malloc, and resets dlerror. So the constructor
  // looks everything up.
  static void ResolveAll();

 protected:
  // Null if there is none. Works before the constructor has run.
  void* address() {
    void* const found = address_.load(std::memory_order_relaxed);
    return found != nullptr ? found : Resolve();
  }

 private:
  void* Resolve();

  const char* name_;
  Glibc glibc_;
  std::atomic<void*> address_ = nullptr;
};

template <typename Function>
class Next : public Symbol {
 public:
  using Symbol::Symbol;

  explicit operator bool() { return address() != nullptr; }

  template <typename... Args>
  auto operator()(Args... args) {
    return reinterpret_cast<Function*>(address())(args...);
  }
};

}  // namespace rdmashim::shim

// Begins the definition of the wrapper of `name`, in which real_<name> is the next definition. The
// wrappers are all that the library exports. They go by assembler name, as the headers declare them
// in ways that differ from one glibc to the next.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types
#define RDMASHIM_WRAP(Type, name, parameters, ...)                                                 \
  [[gnu::section("rdmashim_next"), gnu::used]] static constinit Next<Type parameters> real_##name( \
      #name __VA_OPT__(, Glibc{__VA_ARGS__}));                                                     \
  extern "C" [[gnu::visibility("default")]] Type wrap_##name parameters __asm__(#name);            \
  Type wrap_##name parameters
// NOLINTEND(bugprone-macro-parentheses)
