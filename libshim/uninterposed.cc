// The functions of libc that start-up uses, and that a sanitizer replaces.
//
// Clang links a sanitizer into the program, where it is not yet ready when the constructor runs. So
// the library has unexported definitions of its own, which call libc by its other names for them.
// For the same reason start-up makes its system calls by `syscall`.
#include <sys/types.h>

#include <cstdarg>
#include <cstddef>

extern "C" {

int __vsnprintf(char* to, size_t room, const char* format, va_list args);
int __clone(int (*function)(void*), void* stack, int flags, void* argument, ...);
char* __strerror_r(int error, char* to, size_t room);

// By assembler name, as the compiler knows the plain ones for libc's.
#define RDMASHIM_OWN(Type, name, parameters) \
  Type own_##name parameters __asm__(#name); \
  Type own_##name parameters

RDMASHIM_OWN(int, vsnprintf, (char* to, size_t room, const char* format, va_list args)) {
  return __vsnprintf(to, room, format, args);
}

RDMASHIM_OWN(int, snprintf, (char* to, size_t room, const char* format, ...)) {
  va_list args;
  va_start(args, format);
  const int size = __vsnprintf(to, room, format, args);
  va_end(args);
  return size;
}

RDMASHIM_OWN(int, clone,
             (int (*function)(void*), void* stack, int flags, void* argument, pid_t* parent_id,
              void* tls, pid_t* child_id)) {
  return __clone(function, stack, flags, argument, parent_id, tls, child_id);
}

RDMASHIM_OWN(char*, strerror_r, (int error, char* to, size_t room)) {
  return __strerror_r(error, to, room);
}

}  // extern "C"
