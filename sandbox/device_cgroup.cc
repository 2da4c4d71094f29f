#include "sandbox/device_cgroup.h"

#include <fcntl.h>
#include <linux/bpf.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>

#include <cstring>

#include <array>
#include <set>
#include "base/cgroups.h"
#include "base/shared_memory.h"
#include "base/unique_fd.h"
#include "sandbox/guarded_nodes.h"

namespace rdmashim::sandbox {
namespace {

// With AT_EACCESS the file's mode is judged as root, whatever the real uid, which is what a device
// program sees.
bool PassesCgroup(const std::string& path) {
  return std::ranges::any_of(std::array{R_OK, W_OK}, [&](int right) {
    return syscall(SYS_faccessat2, AT_FDCWD, path.c_str(), right, AT_EACCESS) == 0 ||
           errno != EPERM;
  });
}

std::vector<bpf_insn> DenyingProgram(std::span<const protocol::NodePattern> guarded) {
  std::vector<bpf_insn> program;
  const auto add = [&](int code, int target, int source, int offset, unsigned constant) {
    program.push_back({static_cast<uint8_t>(code), static_cast<uint8_t>(target),
                       static_cast<uint8_t>(source), static_cast<int16_t>(offset),
                       static_cast<int32_t>(constant)});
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
  std::set<uint32_t> distinct(ids.begin(), ids.end());
  distinct.erase(0);
  return std::ranges::all_of(distinct, [&](uint32_t id) {
    return AttachBeside(
        cgroup, UniqueFd(Bpf(BPF_PROG_GET_FD_BY_ID, [id](bpf_attr& ask) { ask.prog_id = id; })));
  });
}

}  // namespace

std::vector<protocol::NodePattern> GuardedBy(const protocol::Confinement& confinement) {
  return {confinement.guarded.begin(), confinement.guarded.begin() + confinement.patterns};
}

absl::StatusOr<AllowedNodes> ProbeDeviceCgroup(pid_t process,
                                               std::span<const protocol::NodePattern> guarded) {
  std::vector<host::HostNode> nodes = host::AllNodes();
  std::erase_if(nodes, [&](const host::HostNode& node) { return !IsAmong(guarded, node.number); });
  std::vector<std::string> paths;
  std::ranges::transform(nodes, std::back_inserter(paths), &host::HostNode::source);
  const absl::StatusOr<SharedMemory> results =
      SharedMemory::Create("rdmashim-probe", 2 * nodes.size() + 1, SharedMemory::Writers::kAnyone);
  if (!results.ok()) return results.status();
  const std::string folder = CgroupOf(process, "devices");
  const UniqueFd members(open((folder + "/cgroup.procs").c_str(), O_WRONLY | O_CLOEXEC));

  // The broker has other threads, so the child makes system calls only.
  const pid_t child = members ? fork() : -1;
  if (child == 0) {
    if (write(members.get(), "0", 1) != 1) _exit(errno);
    auto result = results->bytes().begin();
    for (const uid_t user : {0U, 65534U}) {
      syscall(SYS_setresuid, user, -1, -1);
      for (const std::string& path : paths) *result++ = static_cast<std::byte>(PassesCgroup(path));
    }
    _exit(0);
  }
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) != child || status != 0) {
    return absl::ErrnoToStatus(status == 0         ? errno
                               : WIFEXITED(status) ? WEXITSTATUS(status)
                                                   : EINTR,
                               "cannot try the device cgroup " + folder);
  }
  AllowedNodes allowed;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (results->bytes()[i] != std::byte{}) allowed.to_root.push_back(nodes[i]);
    if (results->bytes()[nodes.size() + i] != std::byte{}) allowed.to_others.push_back(nodes[i]);
  }
  return allowed;
}

absl::Status DenyToUsers(const std::string& folder,
                         std::span<const protocol::NodePattern> guarded) {
  const std::vector<bpf_insn> code = DenyingProgram(guarded);
  const UniqueFd program(Bpf(BPF_PROG_LOAD, [&](bpf_attr& load) {
    load.prog_type = BPF_PROG_TYPE_CGROUP_DEVICE;
    load.insns = AddressOf(code.data());
    load.insn_cnt = static_cast<uint32_t>(code.size());
    load.license = AddressOf("");
    std::ranges::copy("rdmashim", load.prog_name);
  }));
  const UniqueFd cgroup(program ? open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1);
  if (cgroup && AttachThoseInEffect(cgroup) && AttachBeside(cgroup, program))
    return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot attach a device program to " + folder);
}

}  // namespace rdmashim::sandbox
