// Entering and listing one folder.
#include <dirent.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

#include "libshim/next.h"
#include "libshim/visibility.h"

namespace rdmashim::shim {
namespace {

static_assert(sizeof(dirent) == sizeof(dirent64), "each function and its 64 twin share a body");

bool IsHiddenIn(DIR* folder, const dirent* entry) {
  return entry != nullptr && IsHiddenEntry(dirfd(folder), entry->d_name, entry->d_ino);
}

// Returns the size of what is left.
size_t DropHidden(int folder, char* records, size_t size) {
  for (size_t at = 0; at < size;) {
    const auto* entry = reinterpret_cast<const dirent64*>(records + at);
    const size_t length = entry->d_reclen;
    if (IsHiddenEntry(folder, entry->d_name, entry->d_ino)) {
      size -= length;
      std::memmove(records + at, records + at + length, size - at);
    } else {
      at += length;
    }
  }
  return size;
}

}  // namespace

RDMASHIM_WRAP(int, chdir, (const char* path)) { return real_chdir(Shown(AT_FDCWD, path)); }

RDMASHIM_WRAP(DIR*, opendir, (const char* path)) { return real_opendir(Shown(AT_FDCWD, path)); }

#define RDMASHIM_WRAP_READDIR(name)                                                               \
  RDMASHIM_WRAP(dirent*, name, (DIR * folder)) {                                                  \
    dirent* entry = nullptr;                                                                      \
    while (IsHiddenIn(folder, entry = real_##name(folder))) {                                     \
    }                                                                                             \
    return entry;                                                                                 \
  }                                                                                               \
  RDMASHIM_WRAP(int, name##_r, (DIR * folder, dirent * buffer, dirent * *entry)) {                \
    int error = 0;                                                                                \
    while ((error = real_##name##_r(folder, buffer, entry)) == 0 && IsHiddenIn(folder, *entry)) { \
    }                                                                                             \
    return error;                                                                                 \
  }

RDMASHIM_WRAP_READDIR(readdir)
RDMASHIM_WRAP_READDIR(readdir64)

RDMASHIM_WRAP(ssize_t, getdents64, (int folder, void* buffer, size_t room)) {
  while (true) {
    const ssize_t size = real_getdents64 ? real_getdents64(folder, buffer, room)
                                         : syscall(SYS_getdents64, folder, buffer, room);
    if (size <= 0) return size;
    // If every entry was hidden, read on: the caller would take 0 for the end of the folder.
    const size_t left = DropHidden(folder, static_cast<char*>(buffer), static_cast<size_t>(size));
    if (left != 0) return static_cast<ssize_t>(left);
  }
}

}  // namespace rdmashim::shim
