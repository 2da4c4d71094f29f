#include "tests/support/launch.h"

#include <fcntl.h>
#include <grp.h>
#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "absl/strings/str_join.h"

namespace rdmashim::test {
namespace {

namespace fs = std::filesystem;
using std::chrono::steady_clock;

UniqueFd NewCapture() {
  UniqueFd file(memfd_create("capture", MFD_CLOEXEC));
  fcntl(file.get(), F_SETFL, O_APPEND);
  return file;
}

std::string ReadCapture(const UniqueFd& file) {
  return ReadFile("/proc/self/fd/" + std::to_string(file.get()));
}

[[noreturn]] void Become(const Launch& launch, const Scratch& scratch) {
  std::vector<std::string> words = launch.argv;
  std::vector<std::string> env = launch.env;
  env.insert(env.begin(), {"HOME=" + scratch.path(), "TMPDIR=" + scratch.path()});
  if (launch.policy) env.push_back("RDMASHIM_POLICY=" + scratch.path() + "/policy.toml");
  std::vector<std::string> preloads;
  if (launch.mode == Mode::kPreload) preloads.push_back(Built("librdmashim.so"));
  if (!words.empty() && words[0] == "rping") preloads.push_back(Built("libsteady_rping.so"));
  if (std::ranges::count(words, "-R") != 0 && words[0].starts_with("ib_"))
    preloads.push_back(Built("libsteady_perftest.so"));
  if (!preloads.empty()) env.push_back("LD_PRELOAD=" + absl::StrJoin(preloads, ":"));
  if (launch.mode == Mode::kRun) words.insert(words.begin(), {Built("rdmashim"), "run", "--"});
  for (std::string& entry : env) putenv(entry.data());
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);

  if (chdir(scratch.path().c_str()) != 0) _exit(120);
  if (launch.before_exec) launch.before_exec();
  if (launch.user == User::kNobody &&
      (setgroups(0, nullptr) != 0 || setgid(kNobody) != 0 || setuid(kNobody) != 0)) {
    _exit(121);
  }
  execvp(argv[0], argv.data());
  perror(argv[0]);
  _exit(122);
}

}  // namespace

std::string Built(const std::string& name) {
  // Another build, such as one with a sanitizer, may stand in for whichever files it has.
  const char* other = getenv("RDMASHIM_TEST_BUILD");
  if (other != nullptr && fs::exists(fs::path(other) / name)) return fs::path(other) / name;
  return RDMASHIM_BINARY_DIR "/" + name;
}
std::string Source(const std::string& name) { return RDMASHIM_SOURCE_DIR "/" + name; }

int Rounds(int quick, int full) { return getenv("RDMASHIM_TEST_FULL") != nullptr ? full : quick; }

std::chrono::seconds LongestTimeout() {
  const char* limit = getenv("RDMASHIM_TEST_SECONDS");
  return std::chrono::seconds((limit == nullptr ? 600 : std::stoi(limit)) - 30);
}

Scratch::Scratch() : path_("/tmp/rdmashim-test-XXXXXX") {
  EXPECT_NE(mkdtemp(path_.data()), nullptr);
  fs::permissions(path_, fs::perms::all);
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

std::string Scratch::Write(const std::string& name, const std::string& text) const {
  const fs::path file = fs::path(path_) / name;
  fs::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << text;
  return file;
}

std::vector<std::string> Outcome::Messages() const {
  std::vector<std::string> messages;
  std::istringstream lines(err);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("rdmashim: ")) messages.push_back(line);
  }
  return messages;
}

std::ostream& operator<<(std::ostream& stream, const Outcome& outcome) {
  return stream << "status " << outcome.status << "\n--- stdout\n"
                << outcome.out << "--- stderr\n"
                << outcome.err;
}

Child::Child(const Launch& launch)
    : out_(NewCapture()), err_(NewCapture()), deadline_(steady_clock::now() + launch.timeout) {
  EXPECT_LE(launch.timeout, LongestTimeout());
  if (launch.policy) std::ignore = scratch_.Write("policy.toml", *launch.policy);
  pid_ = fork();
  if (pid_ != 0) return;
  dup2(out_.get(), STDOUT_FILENO);
  dup2(err_.get(), STDERR_FILENO);
  Become(launch, scratch_);
}

Child::~Child() {
  if (pid_ <= 0) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

std::string Child::OutputSoFar() const { return ReadCapture(out_); }

Outcome Child::Wait() {
  const UniqueFd pidfd(syscall(SYS_pidfd_open, pid_, 0));
  pollfd exited{.fd = pidfd.get(), .events = POLLIN, .revents = 0};
  const auto left = duration_cast<std::chrono::milliseconds>(deadline_ - steady_clock::now());
  if (poll(&exited, 1, static_cast<int>(std::max<int64_t>(left.count(), 0))) != 1) {
    ADD_FAILURE() << "timed out";
    kill(pid_, SIGKILL);
  }
  int status = 0;
  waitpid(std::exchange(pid_, -1), &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), ReadCapture(out_),
          ReadCapture(err_)};
}

Outcome Execute(const Launch& launch) { return Child(launch).Wait(); }

std::string Shell(const std::string& command) {
  const Outcome outcome = Execute({.argv = {"sh", "-ec", command}, .mode = Mode::kNative});
  EXPECT_EQ(outcome.status, 0) << command << "\n" << outcome;
  return outcome.out;
}

std::string ReadFile(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

bool Eventually(const std::function<bool()>& condition, std::chrono::milliseconds timeout) {
  const auto deadline = steady_clock::now() + timeout;
  while (!condition()) {
    if (steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return true;
}

pid_t FindBroker(const std::string& policy_path) {
  using namespace std::string_literals;
  std::error_code ignored;
  for (const fs::path& process : fs::directory_iterator("/proc", ignored)) {
    const std::string words = ReadFile(process / "cmdline");
    if (words.starts_with("rdmashim\0broker\0"s) && words.find(policy_path) != std::string::npos &&
        ReadFile(process / "comm") != "rdmashim-minder\n") {
      return std::stoi(process.filename());
    }
  }
  return 0;
}

void BreakSyscall(int number, int error) {
  // Not by libseccomp, which cannot load a filter in a process that has called seccomp_api_set.
  auto code = std::to_array<sock_filter>({
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<uint32_t>(number), 0, 1),
      BPF_STMT(BPF_RET | BPF_K, error == kKillProcess
                                    ? SECCOMP_RET_KILL_PROCESS
                                    : SECCOMP_RET_ERRNO | static_cast<uint32_t>(error)),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  });
  const sock_fprog program = {code.size(), code.data()};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program) != 0) {
    _exit(123);
  }
}

void ForbidSyscalls() {
  static constexpr auto kCode = std::to_array<sock_filter>({
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
  });
  const sock_fprog program = {kCode.size(), const_cast<sock_filter*>(kCode.data())};
  if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program) != 0) _exit(123);
}

}  // namespace rdmashim::test
