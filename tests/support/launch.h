// Runs programs natively or confined, as root or as an unprivileged user.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "base/unique_fd.h"

namespace rdmashim::test {

enum class Mode : uint8_t { kNative, kPreload, kRun };
enum class User : uint8_t { kRoot, kNobody };

inline constexpr uid_t kNobody = 65534;

std::string Built(const std::string& name);
std::string Source(const std::string& name);

// How often to repeat something: a little in ./dev test, and in full in ./dev soak.
int Rounds(int quick, int full);

// The longest that a launch may take. It ends before CTest's limit, which ./dev sets from the same
// variable, so that a test which hangs can still say where.
std::chrono::seconds LongestTimeout();

// A folder that anyone may write, and that goes with its owner.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  [[nodiscard]] const std::string& path() const { return path_; }
  // Returns the file's path.
  [[nodiscard]] std::string Write(const std::string& name, const std::string& text) const;

 private:
  std::string path_;
};

struct Launch {
  std::vector<std::string> argv{};
  Mode mode = Mode::kPreload;
  User user = User::kRoot;
  std::optional<std::string> policy{};  // its text
  std::vector<std::string> env{};       // NAME=VALUE
  std::function<void()> before_exec{};  // still as the caller's user
  std::chrono::seconds timeout{120};    // at most LongestTimeout
};

struct Outcome {
  int status = -1;  // as a shell gives it
  std::string out;
  std::string err;

  // The lines of stderr that are rdmashim's.
  [[nodiscard]] std::vector<std::string> Messages() const;
  friend std::ostream& operator<<(std::ostream& stream, const Outcome& outcome);
};

class Child {
 public:
  explicit Child(const Launch& launch);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  [[nodiscard]] pid_t pid() const { return pid_; }
  [[nodiscard]] std::string policy_path() const { return scratch_.path() + "/policy.toml"; }
  [[nodiscard]] std::string OutputSoFar() const;

  // Kills it at its timeout.
  Outcome Wait();

 private:
  Scratch scratch_;  // also its working folder and its home
  UniqueFd out_;
  UniqueFd err_;
  std::chrono::steady_clock::time_point deadline_;
  pid_t pid_ = -1;
};

Outcome Execute(const Launch& launch);

// Runs a command line natively, as the caller, and expects it to succeed.
std::string Shell(const std::string& command);

std::string ReadFile(const std::string& path);

// Polls. Returns whether the condition came true in time.
bool Eventually(const std::function<bool()>& condition,
                std::chrono::milliseconds timeout = std::chrono::seconds(30));

// The live broker that was started with this policy file, or 0.
pid_t FindBroker(const std::string& policy_path);

// Makes a system call fail in this process and its children, as on a kernel that lacks it.
inline constexpr int kKillProcess = -1;  // in place of an errno
void BreakSyscall(int number, int error);

// From here on, any system call of this thread but exit kills the process.
void ForbidSyscalls();

}  // namespace rdmashim::test
