#include "base/program.h"

#include <elf.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstring>

#include "base/unique_fd.h"

namespace rdmashim {
namespace {

template <typename T>
bool ReadAt(const UniqueFd& file, uint64_t offset, T& value, size_t size = sizeof(T)) {
  return syscall(SYS_pread64, file.get(), &value, size, offset) > 0;
}

bool IsExecutable(const char* path) {
  struct stat status {};
  return syscall(SYS_newfstatat, AT_FDCWD, path, &status, 0) == 0 && S_ISREG(status.st_mode) &&
         syscall(SYS_faccessat, AT_FDCWD, path, X_OK) == 0;
}

const char* LastName(const char* path) {
  const char* const slash = strrchr(path, '/');
  return slash == nullptr ? path : slash + 1;
}

// As the kernel reads "#!": a path, and then the rest of the line as one argument.
Program ReadScript(const UniqueFd& file) {
  Program script = {Program::Kind::kScript};
  char* const line = script.interpreter.data();
  ReadAt(file, 2, script.interpreter, script.interpreter.size() - 2);
  size_t end = strcspn(line, "\n");
  while (end > 0 && (line[end - 1] == ' ' || line[end - 1] == '\t')) --end;
  line[end] = '\0';
  const size_t blanks = strspn(line, " \t");
  std::memmove(line, line + blanks, end - blanks + 1);
  if (const size_t gap = strcspn(line, " \t"); line[gap] != '\0') {
    script.argument = gap + strspn(line + gap, " \t");
    line[gap] = '\0';
  }
  return script;
}

}  // namespace

Program Program::Read(const char* path) {
  const UniqueFd file(
      syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
  Elf64_Ehdr header{};
  if (!ReadAt(file, 0, header)) return {};
  if (header.e_ident[0] == '#' && header.e_ident[1] == '!') return ReadScript(file);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) return {};
  if (header.e_ident[EI_CLASS] != ELFCLASS64) return {Kind::k32Bit};

  Program program = {Kind::kStatic};

  Elf64_Phdr segment{};
  for (size_t i = 0; i < header.e_phnum; ++i) {
    if (!ReadAt(file, header.e_phoff + i * sizeof segment, segment)) return {};
    if (segment.p_type != PT_INTERP) continue;
    ReadAt(file, segment.p_offset, program.interpreter, program.interpreter.size() - 1);
    program.kind =
        strstr(program.interpreter.data(), "ld-musl") != nullptr ? Kind::kMusl : Kind::kGlibc;
    break;
  }
  return program;
}

bool HasFileCapabilities(const char* path) {
  return syscall(SYS_getxattr, path, "security.capability", nullptr, 0L) > 0;
}

const char* FindOnPath(const char* name, const char* search_path, std::span<char> buffer) {
  if (strchr(name, '/') != nullptr) return name;
  const size_t size = strlen(name) + 1;
  for (const char* folder = search_path == nullptr ? "/bin:/usr/bin" : search_path;; ++folder) {
    const size_t length = strcspn(folder, ":");
    if (length + size + 2 <= buffer.size()) {
      char* end = length == 0 ? std::copy_n(".", 1, buffer.data())
                              : std::copy_n(folder, length, buffer.data());
      *end++ = '/';
      std::copy_n(name, size, end);
      if (IsExecutable(buffer.data())) return buffer.data();
    }
    folder += length;
    if (*folder == '\0') return nullptr;
  }
}

bool ThroughLoader::MayBeNeeded() {
  return syscall(SYS_getuid) != 0 && syscall(SYS_prctl, PR_GET_NO_NEW_PRIVS, 0L, 0L, 0L, 0L) == 1;
}

ThroughLoader::ThroughLoader(const char* path, const char* argv0) {
  if (path == nullptr || argv0 == nullptr || !MayBeNeeded() || !IsExecutable(path)) return;
  script_ = Program::Read(path);
  const bool is_script = script_.kind == Program::Kind::kScript;
  const char* const file = is_script ? script_.interpreter.data() : path;
  // The loader would look for a bare name among the libraries.
  if (strchr(file, '/') == nullptr || !HasFileCapabilities(file) || !IsExecutable(file)) return;
  program_ = Program::Read(file);
  if (program_.kind != Program::Kind::kGlibc) return;

  words_[count_++] = program_.interpreter.data();
  if (is_script) {
    words_[count_++] = file;
    if (script_.argument != 0) words_[count_++] = file + script_.argument;
  } else if (strcmp(LastName(argv0), LastName(path)) != 0) {
    // Up to glibc 2.33, which brought this option, the loader is a link to ld-2.NN.so.
    std::array<char, 256> target{};
    syscall(SYS_readlinkat, AT_FDCWD, words_[0], target.data(), target.size() - 1);
    if (strstr(target.data(), "ld-2.") != nullptr) {
      count_ = 0;
      return;
    }
    words_[count_++] = "--argv0";
    words_[count_++] = argv0;
  }
  words_[count_++] = path;
}

}  // namespace rdmashim
