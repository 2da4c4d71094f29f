// How the kernel and the loader would start a program's file. Allocates nothing.
#pragma once

#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <span>

namespace rdmashim {

struct Program {
  enum class Kind : uint8_t { kUnknown, kScript, kStatic, kGlibc, kMusl, k32Bit };

  static Program Read(const char* path);

  Kind kind = Kind::kUnknown;
  std::array<char, 256> interpreter{};  // the loader, or a script's program
  size_t argument = 0;                  // where that holds a script's argument, if it has one
};

// The loader ignores LD_PRELOAD for such a file, unless root runs it.
bool HasFileCapabilities(const char* path);

// The file that execvp would run, or null. `buffer` may hold it.
const char* FindOnPath(const char* name, const char* search_path, std::span<char> buffer);

// Under no_new_privs a file's capabilities are not granted, and yet they make the loader ignore
// LD_PRELOAD. Run by its loader, such a program has the same privileges and obeys the variable.
class ThroughLoader {
 public:
  ThroughLoader(const char* path, const char* argv0);
  ThroughLoader(const ThroughLoader&) = delete;
  ThroughLoader& operator=(const ThroughLoader&) = delete;

  // Whether any program could need it in this process.
  static bool MayBeNeeded();

  // What to put in place of argv[0]; the first is the file to run. Empty if it is not needed.
  [[nodiscard]] std::span<const char* const> words() const { return {words_.data(), count_}; }

 private:
  Program script_;
  Program program_;
  std::array<const char*, 4> words_{};
  size_t count_ = 0;
};

}  // namespace rdmashim
