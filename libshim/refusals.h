// Says why a call failed, where Landlock, no_new_privs or a dropped capability is the cause. The
// kernel tells the broker nothing of these, so the shim looks once libc's call has failed.
//
// Each kind is said once in a process, and only if the call would have worked outside the sandbox.
// None of these changes errno.
#pragma once

#include <sys/types.h>

#include <cstdint>

namespace rdmashim::shim {

enum class Refused : uint8_t {
  kMount,
  kNamespace,
  kAdministration,
  kPorts,
  kNode,
  kOtherProcess,
  kSysfs,
  kCount,
};

// For the kinds that need only the caller's privileges in order to be told.
void ExplainPrivileged(const char* call, Refused kind);
void ExplainMknod(const char* path, mode_t mode, dev_t number);
void ExplainOtherProcess(const char* call, pid_t process);
void ExplainOpen(int folder, const char* path, int flags);

// For the constructor. If the program's file would have given it a privilege, says so should it
// exit with an error. Many such programs, as `mount` and `ping`, mostly work without.
void WatchLostPrivilege();

}  // namespace rdmashim::shim
