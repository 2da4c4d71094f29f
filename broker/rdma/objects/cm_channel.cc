#include "broker/rdma/objects/cm_channel.h"

#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/poll_now.h"
#include "base/threads.h"
#include "verbs/address.h"

namespace rdmashim::broker {
namespace {

using verbs::Role;

Result Write(int fd, verbs::Bytes message) {
  return write(fd, message.data(), message.size()) < 0 ? -errno : 0;
}

template <typename Command>
Result Send(int fd, uint32_t number, const Command& command, uint16_t out = 0) {
  struct {
    rdma_ucm_cmd_hdr header;
    Command command;
  } const message = {{number, sizeof command, out}, command};
  return Write(fd, verbs::BytesOf(message));
}

uint64_t AddressOf(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// O_NONBLOCK is shared with the program's fd, so it is not the broker's to set.
Result GetEvent(int fd, verbs::Bytes message) {
  if (PollNow(fd, POLLIN) == 0) return -EAGAIN;
  const Interrupter interrupter;  // another thread may take the event first
  const Result result = Write(fd, message);
  return result == -EINTR ? -EAGAIN : result;
}

}  // namespace

Result CmChannel::Run(const verbs::Request& request, std::span<std::byte> response,
                      int other_fd) const {
  const verbs::Attribute& body = *request.FindAttribute(UVERBS_ATTR_CORE_IN);
  const rdma_ucm_cmd_hdr header = {.cmd = request.command->key.id,
                                   .in = std::min(body.wire.len, request.command->request_size),
                                   .out = static_cast<uint16_t>(response.size())};
  std::vector<std::byte> message(sizeof header + body.payload.size());
  std::memcpy(message.data(), &header, sizeof header);
  std::ranges::copy(body.payload, message.begin() + sizeof header);

  const auto replace = [&](Role role, uint64_t value) {
    if (const verbs::Param* param = request.FindParam(role)) {
      std::memcpy(&message[sizeof header + param->offset], &value, param->size);
    }
  };
  const verbs::Attribute* option = request.FindAttribute(UVERBS_ATTR_UHW_IN);
  replace(Role::kResponse, AddressOf(response.data()));
  replace(Role::kOptionValue, AddressOf(option == nullptr ? nullptr : option->payload.data()));
  replace(Role::kChannel, static_cast<uint64_t>(other_fd));

  // RDMA netlink names an id's owner by the thread that made it. If a worker made it and then
  // exited, the sandbox's `rdma resource show` would no longer list the id.
  if (header.cmd == RDMA_USER_CM_CMD_CREATE_ID) {
    return OnLastingThread([&] { return Write(fd, message); });
  }
  return header.cmd == RDMA_USER_CM_CMD_GET_EVENT ? GetEvent(fd, message) : Write(fd, message);
}

Result CmChannel::Query(uint32_t id, rdma_ucm_query_addr_resp& addresses) const {
  return Ask(id, {RDMA_USER_CM_CMD_QUERY, sizeof addresses, RDMA_USER_CM_QUERY_ADDR}, &addresses);
}

Result CmChannel::Ask(uint32_t id, const CmQuestion& question, void* response) const {
  // The structs of both commands are alike.
  return Send(fd, question.command, rdma_ucm_query{AddressOf(response), id, question.argument},
              question.size);
}

Result CmChannel::SetTypeOfService(uint32_t id, uint8_t value) const {
  return Send(
      fd, RDMA_USER_CM_CMD_SET_OPTION,
      rdma_ucm_set_option{AddressOf(&value), id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, sizeof value});
}

void CmChannel::Reject(uint32_t id) const {
  rdma_ucm_reject reject{};
  reject.id = id;
  Send(fd, RDMA_USER_CM_CMD_REJECT, reject);
}

Result CmChannel::Disconnect(uint32_t id) const {
  return Send(fd, RDMA_USER_CM_CMD_DISCONNECT, rdma_ucm_disconnect{id});
}

bool CmChannel::IsConnecting(uint32_t id) const {
  const auto can_propose = [&](verbs::QpState state) {
    ib_uverbs_qp_attr attributes{};
    const rdma_ucm_init_qp_attr ask = {AddressOf(&attributes), id, static_cast<uint32_t>(state)};
    return Send(fd, RDMA_USER_CM_CMD_INIT_QP_ATTR, ask, sizeof attributes) == 0;
  };
  // The attributes for sending come with the peer's answer.
  return can_propose(verbs::QpState::kInit) && !can_propose(verbs::QpState::kRts);
}

Result CmChannel::TryBind(verbs::Bytes sockaddr, rdma_ucm_query_addr_resp& addresses) {
  // Use a private channel, where the program cannot interfere with the id.
  const UniqueFd channel(open("/dev/infiniband/rdma_cm", O_RDWR | O_CLOEXEC));
  if (!channel) return -errno;
  rdma_ucm_create_id_resp created{};
  rdma_ucm_create_id create{};
  create.response = AddressOf(&created);
  create.ps = RDMA_PS_TCP;
  Result result = Send(channel.get(), RDMA_USER_CM_CMD_CREATE_ID, create, sizeof created);
  if (result != 0) return result;

  rdma_ucm_bind bind{};
  bind.id = created.id;
  bind.addr_size = static_cast<uint16_t>(
      verbs::CopyWithoutPort(sockaddr, std::as_writable_bytes(std::span(&bind.addr, 1))));
  result = Send(channel.get(), RDMA_USER_CM_CMD_BIND, bind);
  return result != 0 ? result : CmChannel{channel.get()}.Query(created.id, addresses);
}

}  // namespace rdmashim::broker
