#include "libshim/cm_client.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_user_cm.h>

#include <algorithm>
#include <cstring>
#include <tuple>

#include "libshim/channel.h"
#include "libshim/report.h"
#include "libshim/settings.h"
#include "libshim/slot.h"
#include "libshim/user_memory.h"

namespace rdmashim::shim {
namespace {

using protocol::CmFileChoice;
using verbs::Request;
using verbs::Role;

// Polls by system call, as glibc's poll is a cancellation point.
bool HasNoEvent(int fd) {
  pollfd state = {fd, POLLIN, 0};
  timespec no_wait = {};
  return Syscall(SYS_ppoll, &state, 1L, &no_wait, nullptr, 0L) == 0;
}

// Answers a QUERY or an INIT_QP_ATTR, if the broker has given the answer with the id's last event.
bool AnswerFromEvent(const DeviceFd& device, verbs::Bytes written) {
  static_assert(sizeof(rdma_ucm_query) == sizeof(rdma_ucm_init_qp_attr) &&
                offsetof(rdma_ucm_query, option) == offsetof(rdma_ucm_init_qp_attr, qp_state));
  const auto header = verbs::Load<rdma_ucm_cmd_hdr>(written);
  if (header.in != sizeof(rdma_ucm_query) ||
      (header.cmd != RDMA_USER_CM_CMD_QUERY && header.cmd != RDMA_USER_CM_CMD_INIT_QP_ATTR))
    return false;
  const auto question = verbs::Load<rdma_ucm_query>(written, sizeof header);
  const protocol::CmAnswers& given =
      device.process->mailbox.load()->cm_answers[question.id % protocol::CmAnswers::kPlaces];
  const uint64_t version = given.version;
  if (version == 0 || given.id != question.id || given.fd != device.fd ||
      given.tag != device.info.tag)
    return false;
  const std::span answers =
      std::span(given.answers).first(std::min<size_t>(given.count, given.answers.size()));
  const auto found = std::ranges::find_if(answers, [&](const protocol::CmAnswers::Answer& one) {
    return one.command == header.cmd && one.size == header.out && one.argument == question.option;
  });
  if (found == answers.end() || header.out > found->response.size()) return false;
  const auto response = found->response;
  std::atomic_thread_fence(std::memory_order_acquire);
  if (given.version != version || !IsUsable(ToPointer(question.response), header.out, Use::kWrite))
    return false;
  std::memcpy(ToPointer(question.response), response.data(), header.out);
  return true;
}

Result TraceAnswered(const DeviceFd& device, verbs::Bytes written) {
  Slot slot(*device.process);
  if (Request request; GatherCm(device.fd, written, slot, request) == 0)
    Trace(device.fd, request, 0, slot.mailbox(), 0);
  return 0;
}

// `may_wait`: EAGAIN is not the end of the command, and so is not traced. `trips` counts on.
Result Run(const DeviceFd& device, verbs::Bytes written, bool may_wait, CmFileChoice file,
           unsigned& trips) {
  Slot slot(*device.process);
  Request request;
  if (const Result result = GatherCm(device.fd, written, slot, request); result < 0) return result;

  // Checked before the command runs, or an event would be taken off the queue and then lost.
  const std::optional<uint64_t> address = request.Number(Role::kResponse);
  void* const response = ToPointer(address.value_or(0));
  const size_t size = address ? request.FindAttribute(UVERBS_ATTR_CORE_OUT)->wire.len : 0;
  if (!IsUsable(response, size, Use::kWrite)) return -EFAULT;

  if (const std::optional<uint64_t> fd = request.Number(Role::kChannel)) {
    DeviceFd other;
    const Result result = Resolve(static_cast<int>(*fd), other);
    if (result < 0) return result == -EBADF ? -ENOENT : result == -ENOTTY ? -EINVAL : result;
  }

  // This saves a trip. After a wait, the fd's number may mean another file than the broker's.
  if (may_wait && file == protocol::kFileOfFd && HasNoEvent(device.fd)) return -EAGAIN;
  const Result result = slot.Post(protocol::Op::kCm, device.fd, file);
  trips += slot.trips();
  if (result == 0) {
    std::copy_n(slot.mailbox().response.begin(), size, static_cast<std::byte*>(response));
  }
  if (result != -EAGAIN || !may_wait) Trace(device.fd, request, result, slot.mailbox(), trips);
  return result;
}

// Holds nothing, so the thread may be cancelled here, or leave by a signal handler's longjmp.
Result AwaitEvent(const DeviceFd& device, CmFileChoice file) {
  int type = 0;
  // Around one system call, as glibc makes its own cancellation points.
  pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &type);
  const Result result = Call{.op = protocol::Op::kAwaitEvent,
                             .fd = device.fd,
                             .operand = file,
                             .session = device.process->session}
                            .Attempt();
  pthread_setcanceltype(type, &type);
  return Call::Interpret(result);
}

}  // namespace

Result GatherCm(int fd, verbs::Bytes written, Slot& slot, Request& request) {
  protocol::Slot& mailbox = slot.mailbox();
  // Room for the largest struct. What a short write leaves out reads as zero.
  constexpr size_t kRoom = 512;
  std::fill_n(mailbox.request.begin(), kRoom, std::byte{0});
  std::copy_n(written.begin(), std::min(written.size(), kRoom), mailbox.request.begin());
  if (const auto error = verbs::DecodeCm(mailbox.request, request)) {
    return slot.SendUndecodable(protocol::Op::kCm, fd, request, error);
  }

  if (const verbs::Attribute* option = request.FindAttribute(UVERBS_ATTR_UHW_IN)) {
    const void* value = ToPointer(request.Number(Role::kOptionValue).value_or(0));
    if (!IsUsable(value, option->payload.size(), Use::kRead)) return -EFAULT;
    std::copy_n(static_cast<const std::byte*>(value), option->payload.size(),
                const_cast<std::byte*>(option->payload.data()));
  }
  mailbox.request_bytes = static_cast<uint32_t>(request.size);
  return 0;
}

Result CmWrite(const DeviceFd& device, const void* buffer, size_t size) {
  if (size < sizeof(rdma_ucm_cmd_hdr)) return -EINVAL;
  if (!IsUsable(buffer, size, Use::kRead)) return -EFAULT;
  const verbs::Bytes written(static_cast<const std::byte*>(buffer), size);
  const auto header = verbs::Load<rdma_ucm_cmd_hdr>(written);
  if (header.in > size - sizeof header) return -EINVAL;
  if (AnswerFromEvent(device, written))
    return settings.tracing() ? TraceAnswered(device, written) : 0;

  unsigned trips = 0;
  const bool may_wait = header.cmd == RDMA_USER_CM_CMD_GET_EVENT &&
                        (Syscall(SYS_fcntl, device.fd, F_GETFL) & O_NONBLOCK) == 0;
  Result result = Run(device, written, may_wait, protocol::kFileOfFd, trips);
  if (!may_wait || result != -EAGAIN) return result;
  for (CmFileChoice file = protocol::kFileOfFd; result == -EAGAIN; file = protocol::kFileOfWait) {
    result = AwaitEvent(device, file);
    ++trips;
    if (result == 0) result = Run(device, written, true, protocol::kFileOfWait, trips);
  }
  if (result < 0) {
    std::ignore = Call{.op = protocol::Op::kEndWait, .session = device.process->session}.Ask();
  }
  return result;
}

}  // namespace rdmashim::shim
