// The fixture of the tests that run in the guest. Each runs once as root and once unprivileged.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <functional>
#include <string>

#include "tests/support/launch.h"

namespace rdmashim::test {

// Running part of a test in another process: the test program starts itself again with a filter for
// the current test, runs up to the same call, runs the body there and exits. So whatever comes
// before such a call runs in both processes, unless it is guarded by IsOuter.
class GuestTest : public testing::TestWithParam<User> {
 public:
  static bool IsOuter();

 protected:
  static bool IsRoot() { return GetParam() == User::kRoot; }

  // Runs the body in a process launched like this, expects it to pass, and returns its output.
  // Any `argv` is a command that starts that process.
  Outcome Inside(Launch launch, const std::function<void()>& body);

  Outcome Confined(const std::string& policy, const std::function<void()>& body) {
    return Inside({.policy = policy}, body);
  }

  // Runs the body natively and then confined, and returns the confined output.
  Outcome NativeAndConfined(const std::string& policy,
                            const std::function<void(bool confined)>& body, Launch launch = {});

 private:
  int launches_ = 0;
};

// Inside a confined body.
pid_t OwnBroker();

// How often its threads have gone to sleep.
long BrokerWakeUps();

// How often this thread gives up its core meanwhile, as it does for each trip to the broker.
long SleepsDuring(const std::function<void()>& work);

// Each kills its parent first, which would resume it.
void StopBroker(pid_t broker);
void StopOwnBroker();

// Starts the current body again in a new program image, with this variable set.
// It is by system call, so the shim does not put itself back in LD_PRELOAD.
[[noreturn]] void ExecSelf(const char* variable);

// Runs the body in a forked child, and expects it to pass.
void InChild(const std::function<void()>& body);

// Stops and continues the worker once each time that `steps` has risen, until it exits with 0. A
// stop sends a command back to its start, so the step that it met must then end, and within a
// bound. Returns how many stops met an ioctl or a socket call.
int StopOnceInEachStep(pid_t worker, const std::atomic<int>& steps);

// A counter that forked children share.
std::atomic<int>& SharedCounter();

// Runs one command line now and another when it goes, in the outer process only.
class HostChange {
 public:
  HostChange(const std::string& make, std::string undo);
  HostChange(const HostChange&) = delete;
  HostChange& operator=(const HostChange&) = delete;
  ~HostChange();

 private:
  std::string undo_;
};

// Runs two pieces of a shell script in one sandbox, and `between` outside it while that waits.
Outcome RunAround(Launch launch, const std::string& before, const std::function<void()>& between,
                  const std::string& after);

// The errno of a call that returned -1 or null; 0 if it succeeded.
inline int ErrorOf(long result) { return result < 0 ? errno : 0; }
inline int ErrorOf(const void* result) { return result == nullptr ? errno : 0; }

std::string UserName(const testing::TestParamInfo<User>& info);

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a type
#define RDMASHIM_GUEST_SUITE(name) \
  using name = GuestTest;          \
  INSTANTIATE_TEST_SUITE_P(, name, testing::Values(User::kRoot, User::kNobody), UserName)

// For what takes no other way for root.
#define RDMASHIM_USER_SUITE(name) \
  using name = GuestTest;         \
  INSTANTIATE_TEST_SUITE_P(, name, testing::Values(User::kNobody), UserName)

// For what only root could do even natively, and what is too slow to do twice.
#define RDMASHIM_ROOT_SUITE(name) \
  using name = GuestTest;         \
  INSTANTIATE_TEST_SUITE_P(, name, testing::Values(User::kRoot), UserName)
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace rdmashim::test
