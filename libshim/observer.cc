#include "libshim/observer.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <cstring>

#include "libshim/channel.h"
#include "libshim/cm_client.h"
#include "libshim/gpu_client.h"
#include "libshim/user_memory.h"
#include "libshim/verbs_client.h"
#include "nvidia/escapes.h"
#include "verbs/layout.h"
#include "verbs/legacy.h"

namespace rdmashim::shim {
namespace {

using protocol::Op;
using verbs::Request;
using verbs::Role;

// /dev/null and its like, and terminals.
bool IsEverydayDevice(dev_t number) {
  return major(number) == 1 || major(number) == 5 || major(number) == 136;
}

// As the broker would have packed them, had it run the request.
void PackOutputs(const Request& request, const ib_uverbs_attr* attrs, std::span<std::byte> packed) {
  if (verbs::OutputBytes(request) > packed.size()) return;
  for (const verbs::Attribute& output : request.attributes) {
    if (output.kind == verbs::Kind::kNewHandle) verbs::Store(packed, attrs[output.index].data);
    if (output.kind == verbs::Kind::kOut &&
        IsUsable(ToPointer(output.wire.data), output.wire.len, Use::kRead))
      std::memcpy(packed.data(), ToPointer(output.wire.data), output.wire.len);
    packed = packed.subspan(verbs::PackedBytes(output));
  }
}

// `as_ioctl` describes the command that `run` makes.
template <typename Run>
Result RunVerbs(const DeviceFd& device, void* as_ioctl, Run run) {
  Slot slot(*device.process);
  Request request;
  if (GatherVerbs(device.fd, as_ioctl, slot, request) < 0) return run();
  protocol::Slot& mailbox = slot.mailbox();
  const auto* const attrs = static_cast<ib_uverbs_ioctl_hdr*>(as_ioctl)->attrs;
  const bool for_broker = request.command->executor == verbs::Executor::kBroker;
  Result result = 0;
  do {
    mailbox.wants_done = mailbox.try_again = false;
    if (!for_broker || request.command->is_destroy) slot.Send(Op::kVerbs, device.fd);
    result = run();
    if (result >= 0 && request.command->creates == verbs::Resource::kQp)
      mailbox.new_qp = NewQpOf(request, attrs).Pack();
    if (!for_broker && !mailbox.wants_done && result != -ENOMEM) break;
    if (for_broker && result >= 0) PackOutputs(request, attrs, mailbox.response);
    slot.Send(Op::kDone, device.fd, result < 0 ? -result : 0);
  } while (result == -EBUSY && mailbox.try_again);
  return result;
}

void QueryAddresses(int fd, uint32_t id, protocol::CmSeen& seen) {
  const struct {
    rdma_ucm_cmd_hdr header;
    rdma_ucm_query query;
  } message = {{RDMA_USER_CM_CMD_QUERY, sizeof(rdma_ucm_query), sizeof(rdma_ucm_query_addr_resp)},
               {reinterpret_cast<uintptr_t>(seen.addresses.data()), id, RDMA_USER_CM_QUERY_ADDR}};
  Syscall(SYS_write, fd, &message, sizeof message);
}

// It follows the command, so that no slot is held while a thread waits for an event.
void TellOfCm(const DeviceFd& device, verbs::Bytes written) {
  Slot slot(*device.process);
  Request request;
  if (GatherCm(device.fd, written, slot, request) < 0) return;
  protocol::CmSeen seen{};
  if (const std::optional<uint64_t> address = request.Number(Role::kResponse)) {
    const size_t size = std::min<size_t>(request.FindAttribute(UVERBS_ATTR_CORE_OUT)->wire.len,
                                         seen.response.size());
    if (IsUsable(ToPointer(*address), size, Use::kRead))
      std::memcpy(seen.response.data(), ToPointer(*address), size);
  }
  const std::optional<uint64_t> id = request.Is(verbs::CmKey(RDMA_USER_CM_CMD_GET_EVENT))
                                         ? verbs::Load<rdma_ucm_event_resp>(seen.response).id
                                         : request.Number(Role::kHandle);
  // A destroyed id's number may be another thread's already.
  if (id && !request.Is(verbs::CmKey(RDMA_USER_CM_CMD_DESTROY_ID)))
    QueryAddresses(device.fd, static_cast<uint32_t>(*id), seen);
  verbs::Store(std::span(slot.mailbox().response), seen);
  slot.Send(Op::kCm, device.fd);
}

// These are a provider's data path, which no rule governs.
bool PostsWork(verbs::Bytes written) {
  const uint32_t command = verbs::Load<ib_uverbs_cmd_hdr>(written).command;
  return command == IB_USER_VERBS_CMD_POST_SEND || command == IB_USER_VERBS_CMD_POST_RECV ||
         command == IB_USER_VERBS_CMD_POST_SRQ_RECV || command == IB_USER_VERBS_CMD_POLL_CQ;
}

}  // namespace

int ObserveOpen(int fd, const char* path, int flags) {
  if (fd < 0 || (flags & O_PATH) != 0 || strncmp(path, "/dev/", 5) != 0) return fd;
  const KeepErrno keep;
  struct stat status {};
  if (Syscall(SYS_fstat, fd, &status) != 0 || !S_ISCHR(status.st_mode) ||
      IsEverydayDevice(status.st_rdev) ||
      Call{.op = Op::kLookupNode, .operand = status.st_rdev}.Ask() != 0)
    return fd;
  DeviceFd device = {.fd = fd};
  PassToBroker(device, status.st_rdev);
  return fd;
}

int ObserveVerbsIoctl(int fd, void* argument) {
  const auto run = [&] {
    return Syscall(SYS_ioctl, long{fd}, uint64_t{RDMA_VERBS_IOCTL}, argument,
                   protocol::kAlreadyTold);
  };
  return static_cast<int>(ToLibc([&] {
    DeviceFd device;
    Result known = Resolve(fd, device);
    if (known == -ENOTTY) known = PassToBroker(device);  // it was opened out of the shim's sight
    if (known < 0 || device.is_cm()) return run();
    // A scan of a GID table would tell the broker nothing that the device's opening has not.
    const bool is_untold =
        GidQuery::Of(fd, device.info, argument) && !device.process->mailbox.load()->records_all;
    return is_untold ? run() : RunVerbs(device, argument, run);
  }));
}

ssize_t ObserveWrite(int fd, const void* buffer, size_t size, Write write) {
  const auto run = [&]() -> Result {
    const ssize_t written = write(fd, buffer, size);
    return written < 0 ? -errno : written;
  };
  return ToLibc([&] {
    const verbs::Bytes written(static_cast<const std::byte*>(buffer), size);
    const protocol::FileInfo known = Process::Peek()->File(fd);
    DeviceFd device;
    if (known.driver == protocol::kGpuDriver || !IsUsable(buffer, size, Use::kRead) ||
        (known.driver != protocol::kCmDriver && PostsWork(written)) || Resolve(fd, device) < 0)
      return run();
    if (device.is_cm()) {
      const Result result = run();
      // During a wait for an event, the fd's number may have come to mean another file.
      if (result >= 0 && Syscall(SYS_fcntl, fd, F_GETSIG) == device.info.tag)
        TellOfCm(device, written);
      return result;
    }
    verbs::Builder ioctl(0, 0, 0);
    if (verbs::ConvertWrite(written, device.info.driver, ioctl)) return run();
    // By system call, as a thread that was cancelled here would keep its slot.
    return RunVerbs(device, &ioctl, [&] { return Syscall(SYS_write, fd, buffer, size); });
  });
}

void ObserveGpuIoctl(int fd, uint32_t request, const void* argument) {
  const Process* const known = Process::Peek();
  const nvidia::Escape* const escape =
      nvidia::kMayHaveSubcommand[request & 0xff] ? FindInspectedEscape(fd, request) : nullptr;
  if (escape == nullptr && (known == nullptr || known->File(fd).driver != protocol::kGpuDriver))
    return;
  const KeepErrno keep;
  uint32_t subcommand = 0;
  if (escape != nullptr && escape->subcommand != nvidia::Subcommand::kExport &&
      IsUsable(argument, escape->size, Use::kRead)) {
    subcommand = verbs::Load<uint32_t>({static_cast<const std::byte*>(argument), escape->size},
                                       escape->subcommand_offset);
  }
  const uint64_t operand = uint64_t{subcommand} << 32 | request;
  static constinit std::array<std::atomic<uint64_t>, 1021> told{};
  Process* process = nullptr;
  if (told[operand % told.size()].exchange(operand) != operand && Process::Attach(process) == 0)
    Slot(*process).Send(Op::kGpu, fd, operand);
}

}  // namespace rdmashim::shim
