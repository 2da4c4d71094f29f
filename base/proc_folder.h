#pragma once

#include <dirent.h>
#include <fcntl.h>

#include <array>
#include <charconv>
#include <string_view>

#include "base/unique_fd.h"

namespace rdmashim {

// Visits the numbered entries of a /proc folder. Allocates nothing.
template <typename Visitor>
bool ForEachNumber(const char* path, Visitor visit) {
  const UniqueFd folder(syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_DIRECTORY));
  alignas(dirent64) std::array<char, 2048> buffer;
  long size = -1;
  while (folder && (size = syscall(SYS_getdents64, folder.get(), &buffer, buffer.size())) > 0) {
    for (size_t at = 0; at < static_cast<size_t>(size);) {
      const auto* entry = reinterpret_cast<const dirent64*>(&buffer[at]);
      const std::string_view name = entry->d_name;
      int number = 0;
      if (std::from_chars(name.begin(), name.end(), number).ec == std::errc{}) visit(number);
      at += entry->d_reclen;
    }
  }
  return size == 0;
}

}  // namespace rdmashim
