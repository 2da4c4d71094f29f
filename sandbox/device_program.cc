#include "sandbox/device_program.h"

#include <fcntl.h>
#include <linux/bpf.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/unique_fd.h"

namespace rdmashim::sandbox {
namespace {

struct Program {
  // Four for each pattern, and a few more.
  std::array<bpf_insn, 4 * protocol::Confinement::kMostPatterns + 16> code;
  uint32_t size;
};

Program DenyingProgram(std::span<const protocol::NodePattern> guarded) {
  Program program{};
  const auto add = [&](int code, int target, int source, int offset, unsigned constant) {
    program.code[program.size++] = {static_cast<uint8_t>(code), static_cast<uint8_t>(target),
                                    static_cast<uint8_t>(source), static_cast<int16_t>(offset),
                                    static_cast<int32_t>(constant)};
  };
  const auto load = [&](int target, int field) {
    add(BPF_LDX | BPF_MEM | BPF_W, target, BPF_REG_1, field, 0);
  };
  const auto skip_if = [&](int test, int source, unsigned value, int count) {
    add(BPF_JMP32 | test, source, 0, count, value);
  };
  const auto answer = [&](bool allow) {
    add(BPF_ALU64 | BPF_MOV, BPF_REG_0, 0, 0, allow ? 1 : 0);
    add(BPF_JMP | BPF_EXIT, 0, 0, 0, 0);
  };
  // These outlast a call.
  constexpr int kType = BPF_REG_6;
  constexpr int kMajor = BPF_REG_7;
  constexpr int kMinor = BPF_REG_8;
  load(kType, offsetof(bpf_cgroup_dev_ctx, access_type));
  load(kMajor, offsetof(bpf_cgroup_dev_ctx, major));
  load(kMinor, offsetof(bpf_cgroup_dev_ctx, minor));
  skip_if(BPF_JSET, kType, BPF_DEVCG_DEV_CHAR, 2);
  answer(true);
  add(BPF_JMP | BPF_CALL, 0, 0, 0, BPF_FUNC_get_current_uid_gid);  // the uid is its low half
  skip_if(BPF_JNE, BPF_REG_0, 0, 2);
  answer(true);
  for (const auto& [value, mask] : guarded) {
    const bool any_minor = minor(mask) == 0;
    skip_if(BPF_JNE, kMajor, major(value), any_minor ? 2 : 3);
    if (!any_minor) skip_if(BPF_JNE, kMinor, minor(value), 2);
    answer(false);
  }
  answer(true);
  return program;
}

// The kernel wants every byte that a command does not use to be 0.
template <typename Fill>
long Bpf(bpf_cmd command, Fill fill) {
  bpf_attr attributes;
  std::memset(&attributes, 0, sizeof attributes);
  fill(attributes);
  return syscall(SYS_bpf, command, &attributes, sizeof attributes);
}

uint64_t AddressOf(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

bool AttachBeside(const UniqueFd& cgroup, const UniqueFd& program) {
  return program && Bpf(BPF_PROG_ATTACH, [&](bpf_attr& attach) {
                      attach.target_fd = static_cast<uint32_t>(cgroup.get());
                      attach.attach_bpf_fd = static_cast<uint32_t>(program.get());
                      attach.attach_type = BPF_CGROUP_DEVICE;
                      attach.attach_flags = BPF_F_ALLOW_MULTI;
                    }) == 0;
}

// A cgroup's first program replaces any that is attached above with BPF_F_ALLOW_OVERRIDE, as
// Slurm's are.
bool AttachThoseInEffect(const UniqueFd& cgroup) {
  std::array<uint32_t, 64> ids{};  // a cgroup takes no more
  if (Bpf(BPF_PROG_QUERY, [&](bpf_attr& ask) {
        ask.query.target_fd = static_cast<uint32_t>(cgroup.get());
        ask.query.attach_type = BPF_CGROUP_DEVICE;
        ask.query.query_flags = BPF_F_QUERY_EFFECTIVE;
        ask.query.prog_ids = AddressOf(ids.data());
        ask.query.prog_cnt = ids.size();
      }) != 0) {
    return false;
  }
  // The list repeats a program that is attached at two levels, and a cgroup takes it only once.
  return std::ranges::all_of(ids, [&](const uint32_t& id) {
    if (id == 0 || &id != std::ranges::find(ids, id)) return true;
    return AttachBeside(
        cgroup, UniqueFd(Bpf(BPF_PROG_GET_FD_BY_ID, [id](bpf_attr& ask) { ask.prog_id = id; })));
  });
}

}  // namespace

Result DenyToUsers(const char* folder, const protocol::Confinement& confinement) {
  const Program denying = DenyingProgram(confinement.Guarded());
  const UniqueFd program(Bpf(BPF_PROG_LOAD, [&](bpf_attr& load) {
    load.prog_type = BPF_PROG_TYPE_CGROUP_DEVICE;
    load.insns = AddressOf(denying.code.data());
    load.insn_cnt = denying.size;
    load.license = AddressOf("");
    std::ranges::copy("rdmashim", load.prog_name);
  }));
  const UniqueFd cgroup(program ? open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1);
  return cgroup && AttachThoseInEffect(cgroup) && AttachBeside(cgroup, program) ? 0 : -errno;
}

}  // namespace rdmashim::sandbox
