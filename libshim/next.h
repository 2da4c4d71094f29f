// The next definition of each function that the shim wraps: libc's, or another preloaded library's.
#pragma once

#include <atomic>

namespace rdmashim::shim {

// As dlsym(RTLD_NEXT, name), but safe in a signal handler, inside malloc and after fork, so that
// nothing need be looked up at every exec. It also needs no libdl on an old glibc.
void* FindNext(const char* name);

// The path by which the loader found this library.
const char* OwnPath();

template <typename Function>
class Next {
 public:
  constexpr explicit Next(const char* name) : name_(name) {}

  // Not every glibc has every function.
  explicit operator bool() { return get() != nullptr; }

  template <typename... Args>
  auto operator()(Args... args) {
    return get()(args...);
  }

 private:
  Function* get() {
    Function* function = function_.load(std::memory_order_relaxed);
    if (function == nullptr) [[unlikely]] {
      function = reinterpret_cast<Function*>(FindNext(name_));
      function_.store(function, std::memory_order_relaxed);
    }
    return function;
  }

  const char* name_;
  std::atomic<Function*> function_ = nullptr;
};

}  // namespace rdmashim::shim

// Begins the definition of the wrapper of `name`, in which real_<name> is the next definition. The
// wrappers are all that the library exports. They go by assembler name, as the headers declare them
// in ways that differ from one glibc to the next.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types
#define RDMASHIM_WRAP(Type, name, parameters)                                           \
  static constinit Next<Type parameters> real_##name(#name);                            \
  extern "C" [[gnu::visibility("default")]] Type wrap_##name parameters __asm__(#name); \
  Type wrap_##name parameters
// NOLINTEND(bugprone-macro-parentheses)
