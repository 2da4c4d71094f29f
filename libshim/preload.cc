#include "libshim/preload.h"

#include <fcntl.h>
#include <link.h>
#include <sys/auxv.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>

#include "libshim/result.h"
#include "libshim/user_memory.h"

namespace rdmashim::shim {
namespace {

constexpr std::string_view kPreload = "LD_PRELOAD=";
constexpr std::string_view kMark = "::";
constexpr std::string_view kExport = "export LD_PRELOAD=${LD_PRELOAD+\"$LD_PRELOAD:\"}'";
constexpr std::string_view kExportEnd = "::'; ";

// Absolute, or empty if LD_PRELOAD cannot name it.
constinit std::array<char, PATH_MAX> own_path{};

size_t CountOf(char* const* environment) {
  size_t count = 0;
  while (environment != nullptr && environment[count] != nullptr) ++count;
  return count;
}

// The loader obeys the last. If there is none, the index of the null that ends the list.
size_t IndexOfPreload(char* const* environment) {
  const size_t count = CountOf(environment);
  for (size_t i = count; i-- > 0;) {
    if (environment[i][0] == 'L' && std::string_view(environment[i]).starts_with(kPreload))
      return i;
  }
  return count;
}

// The entry of LD_PRELOAD, with its name; empty if there is none.
std::string_view PreloadOf(char* const* environment) {
  const char* const entry =
      environment == nullptr ? nullptr : environment[IndexOfPreload(environment)];
  return entry == nullptr ? "" : entry;
}

char* Append(char* to, std::initializer_list<std::string_view> pieces) {
  for (const std::string_view piece : pieces) to = std::ranges::copy(piece, to).out;
  *to = '\0';
  return to;
}

void RememberOwnPath(std::string_view library) {
  char* end = own_path.data();
  if (library.size() + 2 >= own_path.size()) return;
  if (!library.starts_with('/')) {
    const Result size = Syscall(SYS_getcwd, end, own_path.size() - library.size() - 1);
    if (size <= 0) return;
    end = Append(end + size - 1, {"/"});
  }
  Append(end, {library});
  if (std::string_view(own_path.data()).find_first_of(": '") != std::string_view::npos)
    own_path[0] = '\0';
}

// A Go program is told by the note that holds its build id.
bool IsGoProgram() {
  const auto* const first = static_cast<const Elf64_Phdr*>(ToPointer(getauxval(AT_PHDR)));
  return std::ranges::any_of(std::span(first, getauxval(AT_PHNUM)), [](const Elf64_Phdr& segment) {
    constexpr std::string_view kTypeAndName("\4\0\0\0Go\0\0", 8);
    const auto* const notes =
        static_cast<const char*>(ToPointer(_r_debug.r_map->l_addr + segment.p_vaddr));
    return segment.p_type == PT_NOTE &&
           std::string_view(notes, segment.p_memsz).find(kTypeAndName) != std::string_view::npos;
  });
}

}  // namespace

const char* Variable(char* const* environment, std::string_view name) {
  for (; environment != nullptr && *environment != nullptr; ++environment) {
    const std::string_view entry = *environment;
    if (entry.size() > name.size() && entry.starts_with(name) && entry[name.size()] == '=') {
      return *environment + name.size() + 1;
    }
  }
  return nullptr;
}

void SetUpPreload(const char* library, char** environment) {
  if (library == nullptr) return;
  RememberOwnPath(library);

  std::string_view entry = PreloadOf(environment);
  // Go starts its children by system call, so only the variable can pass the shim on.
  if (!entry.ends_with(kMark) || IsGoProgram()) return;
  entry.remove_suffix(kMark.size());
  if (!entry.ends_with(library)) return;
  entry.remove_suffix(strlen(library));
  char** const place = environment + IndexOfPreload(environment);
  if (entry == kPreload) {
    for (char** next = place; *next != nullptr; ++next) *next = next[1];
  } else if (entry.ends_with(':')) {
    std::fill(*place + entry.size() - 1, *place + strlen(*place), '\0');
  }
}

bool LacksShim(char* const* environment) {
  const std::string_view own = own_path.data();
  if (own.empty()) return false;
  // Another copy will do, but a relative name depends on the folder and on LD_LIBRARY_PATH.
  const std::string_view name = {own.begin() + own.rfind('/'), own.end()};
  std::string_view list = PreloadOf(environment);
  list.remove_prefix(std::min(list.size(), kPreload.size()));
  while (!list.empty()) {
    const std::string_view one = {list.begin(),
                                  list.begin() + std::min(list.find_first_of(": "), list.size())};
    if (one.starts_with('/') && one.ends_with(name)) return false;
    list.remove_prefix(std::min(one.size() + 1, list.size()));
  }
  // After a chroot the loader would only complain.
  return Syscall(SYS_faccessat, AT_FDCWD, own_path.data(), R_OK) == 0;
}

size_t RoomWithShim(char* const* environment) {
  return (CountOf(environment) + 2) * sizeof(char*) + kPreload.size() +
         PreloadOf(environment).size() + strlen(own_path.data()) + kMark.size() + 2;
}

char** WithShim(char* const* environment, void* room) {
  const size_t count = CountOf(environment);
  auto** const copy = static_cast<char**>(room);
  std::fill_n(std::copy_n(environment, count, copy), 2, nullptr);
  auto* const entry = reinterpret_cast<char*>(copy + count + 2);
  const std::string_view given = PreloadOf(environment);
  Append(entry,
         {given.empty() ? kPreload : given, given.empty() ? "" : ":", own_path.data(), kMark});
  copy[IndexOfPreload(environment)] = entry;
  return copy;
}

size_t RoomWithShim(const char* command) {
  return kExport.size() + strlen(own_path.data()) + kExportEnd.size() + strlen(command) + 1;
}

const char* WithShim(const char* command, void* room) {
  Append(static_cast<char*>(room), {kExport, own_path.data(), kExportEnd, command});
  return static_cast<char*>(room);
}

}  // namespace rdmashim::shim
