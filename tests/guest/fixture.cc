#include "tests/guest/fixture.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <random>

#include "base/files.h"
#include "base/poll_now.h"
#include "tests/guest/rdma.h"

namespace rdmashim::test {
namespace {

constexpr const char* kLaunchVariable = "GUEST_TEST_LAUNCH";

// Tells a body that passed from a process that never got to it.
constexpr int kPassed = 42;

[[noreturn]] void RunAndExit(const std::function<void()>& body) {
  // Only the body's failures count: what came before was meant for the outer process.
  const testing::TestResult& result =
      *testing::UnitTest::GetInstance()->current_test_info()->result();
  const int before = result.total_part_count();
  body();
  std::ignore = fflush(nullptr);
  _exit(result.total_part_count() == before ? kPassed : 1);
}

std::string OwnFilter() {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  return std::string("--gtest_filter=") + test.test_suite_name() + "." + test.name();
}

}  // namespace

bool GuestTest::IsOuter() { return getenv(kLaunchVariable) == nullptr; }

Outcome GuestTest::Inside(Launch launch, const std::function<void()>& body) {
  const std::string number = std::to_string(++launches_);
  if (const char* wanted = getenv(kLaunchVariable)) {
    if (number == wanted) RunAndExit(body);
    return {};
  }
  launch.argv.insert(launch.argv.end(),
                     {std::filesystem::read_symlink("/proc/self/exe"), OwnFilter()});
  launch.user = GetParam();
  launch.env.push_back(std::string(kLaunchVariable) + "=" + number);
  Outcome outcome = Execute(launch);
  EXPECT_EQ(outcome.status, kPassed)
      << (launch.mode == Mode::kNative ? "natively: " : "confined: ") << outcome;
  return outcome;
}

Outcome GuestTest::NativeAndConfined(const std::string& policy,
                                     const std::function<void(bool)>& body, Launch launch) {
  Launch native = launch;
  native.mode = Mode::kNative;
  Inside(native, [&] { body(false); });
  launch.policy = policy;
  return Inside(launch, [&] { body(true); });
}

pid_t OwnBroker() {
  const char* policy = getenv("RDMASHIM_POLICY");
  const pid_t broker = policy == nullptr ? 0 : FindBroker(policy);
  if (broker == 0) std::abort();  // a signal to 0 would go to the whole process group
  return broker;
}

long SleepsDuring(const std::function<void()>& work) {
  const auto sleeps = [] {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw + usage.ru_nivcsw;
  };
  const long before = sleeps();
  work();
  return sleeps() - before;
}

long BrokerWakeUps() {
  const std::string tasks = std::to_string(OwnBroker()) + "/task/";
  long sum = 0;
  for (const std::string& task : ListFolder("/proc/" + tasks)) {
    sum += StatusField("voluntary_ctxt_switches", tasks + task);
  }
  return sum;
}

void StopOwnBroker() { StopBroker(OwnBroker()); }

void StopBroker(pid_t broker) {
  const auto parent = static_cast<pid_t>(StatusField("PPid", std::to_string(broker)));
  kill(parent, SIGKILL);
  EXPECT_TRUE(Eventually([&] { return StatusField("PPid", std::to_string(broker)) != parent; }));
  kill(broker, SIGSTOP);
}

void ExecSelf(const char* variable) {
  setenv(variable, "1", 1);
  const std::string filter = OwnFilter();
  const std::array<const char*, 3> argv = {"again", filter.c_str(), nullptr};
  if (!testing::Test::HasFailure()) syscall(SYS_execve, "/proc/self/exe", argv.data(), environ);
  std::ignore = fflush(nullptr);
  _exit(1);
}

void InChild(const std::function<void()>& body) {
  std::ignore = fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) RunAndExit(body);
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  EXPECT_EQ(status, kPassed << 8) << "the child's wait status";
}

int StopOnceInEachStep(pid_t worker, const std::atomic<int>& steps) {
  const UniqueFd pidfd(syscall(SYS_pidfd_open, worker, 0));
  int in_calls = 0;
  int status = -1;
  for (std::minstd_rand random(1);;) {
    usleep(random() % 1000);
    kill(worker, SIGSTOP);
    if (waitpid(worker, &status, WUNTRACED) != worker || !WIFSTOPPED(status)) break;
    const int call = std::stoi(ReadFile("/proc/" + std::to_string(worker) + "/syscall"));
    in_calls += call == SYS_ioctl || call == SYS_socket ? 1 : 0;
    const int before = steps;
    kill(worker, SIGCONT);
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
    while (steps == before && PollNow(pidfd.get(), POLLIN) == 0) {
      if (std::chrono::steady_clock::now() > deadline) kill(worker, SIGKILL);
      usleep(200);
    }
  }
  EXPECT_EQ(status, 0) << "at step " << steps << "; SIGKILL means that it did not end in time";
  return in_calls;
}

std::atomic<int>& SharedCounter() {
  return *static_cast<std::atomic<int>*>(
      mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
}

HostChange::HostChange(const std::string& make, std::string undo) {
  if (getenv(kLaunchVariable) != nullptr) return;
  undo_ = std::move(undo);
  Shell(make);
}

HostChange::~HostChange() {
  if (!undo_.empty()) Shell(undo_);
}

Outcome RunAround(Launch launch, const std::string& before, const std::function<void()>& between,
                  const std::string& after) {
  const Scratch folder;
  const std::string gate = folder.path() + "/gate";
  mkfifo(gate.c_str(), 0644);
  const UniqueFd writer(open(gate.c_str(), O_RDWR | O_CLOEXEC));
  launch.argv = {"sh", "-c", before + "\necho waits; read -r _ <" + gate + "\n" + after};
  Child job(launch);
  EXPECT_TRUE(Eventually([&] { return job.OutputSoFar().ends_with("waits\n"); }));
  const size_t said = job.OutputSoFar().size();
  between();
  WriteAll(writer.get(), "\n");
  Outcome outcome = job.Wait();
  outcome.out.erase(0, said);
  return outcome;
}

std::string UserName(const testing::TestParamInfo<User>& info) {
  return info.param == User::kRoot ? "Root" : "Nobody";
}

}  // namespace rdmashim::test
