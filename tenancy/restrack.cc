#include "tenancy/restrack.h"

#include <rdma/ib_user_ioctl_verbs.h>

#include <span>

#include "host/netlink.h"
#include "verbs/abi.h"

namespace rdmashim::tenancy {
namespace {

using host::Attributes;

Attributes OfDevice(uint32_t device) {
  Attributes attributes;
  return std::move(attributes.Add(RDMA_NLDEV_ATTR_DEV_INDEX, device));
}

// Empty if there is no such object.
Attributes AskForOne(UniqueFd& link, unsigned command, const Attributes& which) {
  const host::Answer answer = host::AskKernelOn(link, command, false, which);
  return answer.messages.empty() ? Attributes() : Attributes::Parse(answer.messages[0].body);
}

std::vector<Attributes> AskForAll(UniqueFd& link, unsigned command, uint16_t table,
                                  uint32_t device) {
  std::vector<Attributes> all;
  for (const auto& message : host::AskKernelOn(link, command, true, OfDevice(device)).messages) {
    const Attributes body = Attributes::Parse(message.body);
    const std::string* entries = body.Find(table);
    for (const auto& entry : Attributes::Parse(entries == nullptr ? "" : *entries).items)
      all.push_back(Attributes::Parse(entry.value));
  }
  return all;
}

uint8_t ByteOf(const Attributes& object, uint16_t id) {
  const std::string* value = object.Find(id);
  return value == nullptr || value->empty() ? 0 : static_cast<uint8_t>((*value)[0]);
}

pid_t ThreadOf(const Attributes& object) {
  return static_cast<pid_t>(object.Number(RDMA_NLDEV_ATTR_RES_PID).value_or(0));
}

verbs::Endpoint EndpointOf(const Attributes& object, uint16_t id) {
  const std::string* value = object.Find(id);
  if (value == nullptr) return {};
  return verbs::ParseSockaddr(std::as_bytes(std::span(*value))).value_or(verbs::Endpoint());
}

TrackedQp ToQp(const Attributes& qp) {
  const auto state = static_cast<verbs::QpState>(ByteOf(qp, RDMA_NLDEV_ATTR_RES_STATE));
  const uint8_t type = ByteOf(qp, RDMA_NLDEV_ATTR_RES_TYPE);
  return {qp.Number(RDMA_NLDEV_ATTR_RES_LQPN).value_or(0),
          qp.Number(RDMA_NLDEV_ATTR_RES_RQPN),
          qp.Number(RDMA_NLDEV_ATTR_RES_PDN),
          ThreadOf(qp),
          qp.Find(RDMA_NLDEV_ATTR_RES_KERN_NAME) != nullptr,
          type == IB_UVERBS_QPT_XRC_INI || type == IB_UVERBS_QPT_XRC_TGT,
          state >= verbs::QpState::kRtr && state != verbs::QpState::kError};
}

Attributes AskForPd(UniqueFd& link, uint32_t device, uint32_t pd) {
  return AskForOne(link, RDMA_NLDEV_CMD_RES_PD_GET,
                   OfDevice(device).Add(RDMA_NLDEV_ATTR_RES_PDN, pd));
}

}  // namespace

std::optional<uint32_t> Restrack::IndexOf(const host::RdmaDevice& device) {
  for (const auto& message : host::AskKernelOn(link_, RDMA_NLDEV_CMD_GET, true, {}).messages) {
    const Attributes one = Attributes::Parse(message.body);
    if (one.Text(RDMA_NLDEV_ATTR_DEV_NAME) == device.name)
      return one.Number(RDMA_NLDEV_ATTR_DEV_INDEX);
  }
  return std::nullopt;
}

std::optional<TrackedQp> Restrack::FindQp(uint32_t device, uint32_t port, uint32_t number) {
  const Attributes qp = AskForOne(
      link_, RDMA_NLDEV_CMD_RES_QP_GET,
      OfDevice(device).Add(RDMA_NLDEV_ATTR_PORT_INDEX, port).Add(RDMA_NLDEV_ATTR_RES_LQPN, number));
  return qp.items.empty() ? std::nullopt : std::optional(ToQp(qp));
}

std::vector<TrackedQp> Restrack::Qps(uint32_t device) {
  std::vector<TrackedQp> qps;
  for (const auto& qp : AskForAll(link_, RDMA_NLDEV_CMD_RES_QP_GET, RDMA_NLDEV_ATTR_RES_QP, device))
    qps.push_back(ToQp(qp));
  return qps;
}

std::vector<TrackedCmId> Restrack::CmIds(uint32_t device) {
  std::vector<TrackedCmId> ids;
  for (const Attributes& id :
       AskForAll(link_, RDMA_NLDEV_CMD_RES_CM_ID_GET, RDMA_NLDEV_ATTR_RES_CM_ID, device)) {
    ids.push_back({id.Number(RDMA_NLDEV_ATTR_RES_CM_IDN).value_or(0),
                   id.Number(RDMA_NLDEV_ATTR_PORT_INDEX).value_or(0),
                   id.Number(RDMA_NLDEV_ATTR_RES_LQPN).value_or(0), ThreadOf(id),
                   id.Find(RDMA_NLDEV_ATTR_RES_KERN_NAME) != nullptr,
                   EndpointOf(id, RDMA_NLDEV_ATTR_RES_SRC_ADDR),
                   EndpointOf(id, RDMA_NLDEV_ATTR_RES_DST_ADDR)});
  }
  return ids;
}

pid_t Restrack::CreatorOf(uint32_t device, const TrackedQp& qp) {
  if (qp.creator != 0 || !qp.pd) return qp.creator;
  const Attributes pd = AskForPd(link_, device, *qp.pd);
  const std::optional<uint32_t> context = pd.Number(RDMA_NLDEV_ATTR_RES_CTXN);
  if (ThreadOf(pd) != 0 || !context) return ThreadOf(pd);
  return ThreadOf(AskForOne(link_, RDMA_NLDEV_CMD_RES_CTX_GET,
                            OfDevice(device).Add(RDMA_NLDEV_ATTR_RES_CTXN, *context)));
}

std::optional<uint32_t> Restrack::ContextOf(uint32_t device, uint32_t pd) {
  return AskForPd(link_, device, pd).Number(RDMA_NLDEV_ATTR_RES_CTXN);
}

std::vector<uint32_t> Restrack::ContextsMadeBy(uint32_t device, pid_t thread) {
  std::vector<uint32_t> contexts;
  for (const Attributes& context :
       AskForAll(link_, RDMA_NLDEV_CMD_RES_CTX_GET, RDMA_NLDEV_ATTR_RES_CTX, device)) {
    const std::optional<uint32_t> id = context.Number(RDMA_NLDEV_ATTR_RES_CTXN);
    if (id && ThreadOf(context) == thread) contexts.push_back(*id);
  }
  return contexts;
}

}  // namespace rdmashim::tenancy
