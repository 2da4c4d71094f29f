#include "sysfs_overlay/netlink.h"

#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "absl/cleanup/cleanup.h"

namespace rdmashim::sysfs {
namespace {

struct NumberAttribute {
  nlattr header;
  uint32_t value;
};

NumberAttribute Number(uint16_t type, uint32_t value) {
  return {{sizeof(NumberAttribute), type}, value};
}

}  // namespace

std::optional<pid_t> QpCreator(uint32_t device_index, uint32_t port, uint32_t qp_number) {
  const int link = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_RDMA);
  if (link < 0) return std::nullopt;
  const absl::Cleanup closer = [link] { close(link); };

  constexpr uint16_t kType = RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_RES_QP_GET);
  struct Question {
    nlmsghdr header;
    std::array<NumberAttribute, 3> attributes;
  };
  const Question question = {
      {sizeof question, kType, NLM_F_REQUEST, 0, 0},
      {Number(RDMA_NLDEV_ATTR_DEV_INDEX, device_index), Number(RDMA_NLDEV_ATTR_PORT_INDEX, port),
       Number(RDMA_NLDEV_ATTR_RES_LQPN, qp_number)}};
  struct {
    nlmsghdr header;
    std::array<char, 8192> attributes;
  } answer{};
  sockaddr_nl sender{};
  socklen_t sender_size = sizeof sender;
  // The kernel answers within the send.
  send(link, &question, sizeof question, 0);
  const ssize_t size = recvfrom(link, &answer, sizeof answer, MSG_DONTWAIT,
                                reinterpret_cast<sockaddr*>(&sender), &sender_size);
  if (size < NLMSG_HDRLEN || sender.nl_pid != 0 || answer.header.nlmsg_type != kType)
    return std::nullopt;

  const auto end = static_cast<size_t>(size - NLMSG_HDRLEN);
  NumberAttribute attribute{};
  for (size_t at = 0; at + sizeof attribute <= end; at += NLA_ALIGN(attribute.header.nla_len)) {
    std::memcpy(&attribute, &answer.attributes[at], sizeof attribute);
    if (attribute.header.nla_type == RDMA_NLDEV_ATTR_RES_PID) return attribute.value;
    if (attribute.header.nla_len < sizeof(nlattr)) break;
  }
  return std::nullopt;
}

}  // namespace rdmashim::sysfs
