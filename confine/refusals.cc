#include "confine/refusals.h"

#include <seccomp.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace rdmashim::confine {
namespace {

constexpr Refusal kOtherAbi = {
    "32-bit system call", ENOSYS,
    "these could pass round the filter, so a 32-bit program cannot run here; use a 64-bit build, "
    "or run it outside the sandbox"};

constexpr const char* kInWindow =
    "the lowest addresses are kept for the sealed window, and cannot be unmapped or replaced; "
    "have the program use others, and link with -no-pie for Valgrind";
constexpr const char* kIoctlOnly =
    "before Linux 6.10, Landlock does not govern an open with access mode 3; use O_RDONLY or "
    "O_RDWR";

struct TrappedCall {
  int number;
  Refusal refusal;
};

// The filter has the conditions on their arguments.
constexpr auto kTrappedCalls = std::to_array<TrappedCall>({
    {SCMP_SYS(seccomp),
     {"seccomp", EPERM,
      "a process can have one seccomp listener, and the sandbox has it; run this supervisor "
      "outside the sandbox"}},
    {SCMP_SYS(io_uring_setup),
     {"io_uring_setup", ENOSYS,
      "a ring's calls pass no filter; use another I/O engine, or from Linux 6.10 put accept = "
      "[\"netlink_view\"] in the policy"}},
    {SCMP_SYS(munmap), {"munmap", EPERM, kInWindow}},
    {SCMP_SYS(mmap), {"mmap", EPERM, kInWindow}},
    {SCMP_SYS(mremap), {"mremap", EPERM, kInWindow}},
    {SCMP_SYS(shmat), {"shmat", EPERM, kInWindow}},
    {SCMP_SYS(remap_file_pages), {"remap_file_pages", EPERM, kInWindow}},
    {SCMP_SYS(brk), {"brk", EPERM, kInWindow}},
    {SCMP_SYS(open), {"open", EACCES, kIoctlOnly}},
    {SCMP_SYS(openat), {"openat", EACCES, kIoctlOnly}},
    {SCMP_SYS(open_by_handle_at), {"open_by_handle_at", EACCES, kIoctlOnly}},
});

}  // namespace

const Refusal* RefusalOf(const seccomp_data& call) {
  constexpr uint32_t kFirstX32Call = 0x40000000;
  if (call.arch != seccomp_arch_native() || static_cast<uint32_t>(call.nr) >= kFirstX32Call)
    return &kOtherAbi;
  if (call.nr == SCMP_SYS(ioctl)) [[likely]] {
    return nullptr;
  }
  const auto* const found = std::ranges::find(kTrappedCalls, call.nr, &TrappedCall::number);
  return found == kTrappedCalls.end() ? nullptr : &found->refusal;
}

}  // namespace rdmashim::confine
