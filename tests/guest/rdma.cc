#include "tests/guest/rdma.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>

#include "tests/support/launch.h"

namespace rdmashim::test {

ibv_context* OpenDevice(const std::string& name) {
  ibv_device** devices = ibv_get_device_list(nullptr);
  for (size_t i = 0; devices != nullptr && devices[i] != nullptr; ++i) {
    if (name != ibv_get_device_name(devices[i])) continue;
    if (ibv_context* context = ibv_open_device(devices[i])) return context;
  }
  perror(name.c_str());
  std::abort();
}

std::vector<std::string> DeviceNames() {
  std::vector<std::string> names;
  ibv_device** devices = ibv_get_device_list(nullptr);
  for (size_t i = 0; devices != nullptr && devices[i] != nullptr; ++i) {
    names.emplace_back(ibv_get_device_name(devices[i]));
  }
  return names;
}

ibv_qp* CreateQp(ibv_pd* pd, ibv_cq* cq, ibv_qp_type type, ibv_srq* srq) {
  ibv_qp_init_attr attr{};
  attr.send_cq = attr.recv_cq = cq;
  attr.srq = srq;
  attr.cap = {.max_send_wr = 128,
              .max_recv_wr = 128,
              .max_send_sge = 1,
              .max_recv_sge = 1,
              .max_inline_data = 64};
  attr.qp_type = type;
  return ibv_create_qp(pd, &attr);
}

ibv_qp* CreateReadyUdQp(ibv_pd* pd, ibv_cq* cq) {
  ibv_qp* qp = CreateQp(pd, cq, IBV_QPT_UD);
  ibv_qp_attr attr{};
  attr.port_num = 1;
  for (const auto& [state, mask] :
       {std::pair(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
        {IBV_QPS_RTR, 0},
        {IBV_QPS_RTS, IBV_QP_SQ_PSN}}) {
    attr.qp_state = state;
    EXPECT_EQ(ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask), 0);
  }
  return qp;
}

int MoveToInit(ibv_qp* qp, unsigned access) {
  ibv_qp_attr attr{};
  attr.qp_state = IBV_QPS_INIT;
  attr.port_num = 1;
  attr.qp_access_flags = access;
  return ibv_modify_qp(qp, &attr,
                       IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

ibv_ah_attr PathTo(const char* address) {
  ibv_ah_attr path{};
  path.is_global = 1;
  path.port_num = 1;
  path.grh.hop_limit = 1;
  path.grh.sgid_index = kIpv4GidIndex;
  inet_pton(AF_INET6, (std::string("::ffff:") + address).c_str(), &path.grh.dgid);
  return path;
}

int MoveToRtr(ibv_qp* qp, uint32_t peer_qp, const char* peer_address, uint32_t first_psn) {
  return MoveToRtr(qp, peer_qp, PathTo(peer_address), first_psn);
}

ibv_ah_attr PathOf(ibv_qp* qp) {
  ibv_qp_attr attr{};
  ibv_qp_init_attr init{};
  EXPECT_EQ(ibv_query_qp(qp, &attr, IBV_QP_AV, &init), 0);
  return attr.ah_attr;
}

int MoveToRtr(ibv_qp* qp, uint32_t peer_qp, const ibv_ah_attr& path, uint32_t first_psn) {
  ibv_qp_attr attr{};
  attr.qp_state = IBV_QPS_RTR;
  attr.path_mtu = IBV_MTU_1024;
  attr.dest_qp_num = peer_qp;
  attr.rq_psn = first_psn;
  attr.min_rnr_timer = 12;
  attr.max_dest_rd_atomic = 1;
  attr.ah_attr = path;
  return ibv_modify_qp(qp, &attr,
                       IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                           IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
}

int MoveToRts(ibv_qp* qp, uint32_t first_psn) {
  ibv_qp_attr attr{};
  attr.qp_state = IBV_QPS_RTS;
  attr.sq_psn = first_psn;
  attr.timeout = 18;
  attr.retry_cnt = attr.rnr_retry = 7;
  attr.max_rd_atomic = 1;
  return ibv_modify_qp(qp, &attr,
                       IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                           IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
}

int ConnectToItself(ibv_qp* qp, const char* address, uint32_t first_psn) {
  ibv_qp_attr reset{};
  int error = ibv_modify_qp(qp, &reset, IBV_QP_STATE);
  if (error == 0) error = MoveToInit(qp, IBV_ACCESS_REMOTE_WRITE);
  if (error == 0) error = MoveToRtr(qp, qp->qp_num, address, first_psn);
  return error == 0 ? MoveToRts(qp, first_psn) : error;
}

int PostWrite(ibv_qp* qp, const ibv_mr* region) {
  ibv_sge entry{};
  ibv_send_wr request{};
  request.opcode = IBV_WR_RDMA_WRITE;
  if (region != nullptr) {
    entry = {reinterpret_cast<uintptr_t>(region->addr), static_cast<uint32_t>(region->length),
             region->lkey};
    request.sg_list = &entry;
    request.num_sge = 1;
    request.wr.rdma = {entry.addr, region->rkey};
  }
  ibv_send_wr* bad = nullptr;
  return ibv_post_send(qp, &request, &bad);
}

long PortCounter(const std::string& name) {
  return std::stol(ReadFile("/sys/class/infiniband/rxe0/ports/1/hw_counters/" + name));
}

Loopback::Loopback(bool events, bool shared_receive, const char* device, const char* address)
    : context(OpenDevice(device)) {
  if (events) channel = ibv_create_comp_channel(context);
  cq = ibv_create_cq(context, 256, nullptr, channel, 0);
  if (shared_receive) {
    ibv_srq_init_attr attr{.srq_context = nullptr, .attr = {16, 1, 0}};
    srq = ibv_create_srq(pd, &attr);
  }
  sender = CreateQp(pd, cq);
  receiver = CreateQp(pd, cq, IBV_QPT_RC, srq);
  mr = ibv_reg_mr(pd, inbox.data(), inbox.size(), IBV_ACCESS_LOCAL_WRITE);
  for (const auto& [qp, peer] : {std::pair(sender, receiver), std::pair(receiver, sender)}) {
    EXPECT_EQ(MoveToInit(qp), 0);
    EXPECT_EQ(MoveToRtr(qp, peer->qp_num, address), 0);
    EXPECT_EQ(MoveToRts(qp), 0);
  }
}

void Loopback::PostReceive() {
  ibv_sge entry{reinterpret_cast<uintptr_t>(inbox.data()), sizeof inbox, mr->lkey};
  ibv_recv_wr request{.wr_id = 0, .next = nullptr, .sg_list = &entry, .num_sge = 1};
  ibv_recv_wr* bad = nullptr;
  EXPECT_EQ(srq ? ibv_post_srq_recv(srq, &request, &bad) : ibv_post_recv(receiver, &request, &bad),
            0);
}

int Loopback::PostSend(const std::string& text) {
  ibv_sge entry{reinterpret_cast<uintptr_t>(text.data()), static_cast<uint32_t>(text.size()), 0};
  ibv_send_wr request{};
  request.sg_list = &entry;
  request.num_sge = 1;
  request.opcode = IBV_WR_SEND;
  request.send_flags = IBV_SEND_INLINE;
  ibv_send_wr* bad = nullptr;
  return ibv_post_send(sender, &request, &bad);
}

std::string Loopback::Receive() {
  ibv_wc completion{};
  if (!Eventually([&] { return ibv_poll_cq(cq, 1, &completion) == 1; })) return "(nothing)";
  if (completion.status != IBV_WC_SUCCESS) return ibv_wc_status_str(completion.status);
  return {inbox.data(), completion.byte_len};
}

std::string Loopback::RoundTrip(const std::string& text) {
  PostReceive();
  EXPECT_EQ(PostSend(text), 0);
  return Receive();
}

SocketAddress::SocketAddress(const char* address, uint16_t port) {
  value.sin_family = AF_INET;
  value.sin_port = htons(port);
  inet_pton(AF_INET, address, &value.sin_addr);
}

rdma_cm_id* CreateId(rdma_event_channel* channel, rdma_port_space space) {
  rdma_cm_id* id = nullptr;
  if (channel == nullptr || rdma_create_id(channel, &id, nullptr, space) != 0) {
    perror("rdma_create_id");
    std::abort();
  }
  return id;
}

int NextEvent(rdma_event_channel* channel) {
  rdma_cm_event* event = nullptr;
  if (rdma_get_cm_event(channel, &event) != 0) return -1;
  const int type = event->event;
  rdma_ack_cm_event(event);
  return type;
}

int Connect(rdma_cm_id* id, SocketAddress address, const std::string& private_data,
            uint32_t qp_number) {
  if (rdma_resolve_addr(id, nullptr, address.get(), 5000) != 0) return errno;
  if (const int event = NextEvent(id->channel); event != RDMA_CM_EVENT_ADDR_RESOLVED) return -event;
  if (rdma_resolve_route(id, 5000) != 0) return errno;
  if (const int event = NextEvent(id->channel); event != RDMA_CM_EVENT_ROUTE_RESOLVED) {
    return -event;
  }
  rdma_conn_param parameters{};
  parameters.private_data = private_data.c_str();
  parameters.private_data_len = static_cast<uint8_t>(private_data.size() + 1);
  parameters.qp_num = qp_number;
  return rdma_connect(id, &parameters) == 0 ? 0 : errno;
}

CmPair::CmPair(SocketAddress address) {
  rdma_cm_id* listener = CreateId(rdma_create_event_channel());
  EXPECT_EQ(rdma_bind_addr(listener, address.get()) | rdma_listen(listener, 1), 0);
  const auto add_qp = [](rdma_cm_id* id) {
    ibv_qp_init_attr attr{};
    attr.cap = {1, 1, 1, 1, 0};
    attr.qp_type = IBV_QPT_RC;
    EXPECT_EQ(rdma_create_qp(id, nullptr, &attr), 0);
  };
  EXPECT_EQ(rdma_resolve_addr(client, nullptr, address.get(), 5000), 0);
  EXPECT_EQ(NextEvent(client->channel), RDMA_CM_EVENT_ADDR_RESOLVED);
  EXPECT_EQ(rdma_resolve_route(client, 5000), 0);
  EXPECT_EQ(NextEvent(client->channel), RDMA_CM_EVENT_ROUTE_RESOLVED);
  add_qp(client);
  rdma_conn_param parameters{};
  EXPECT_EQ(rdma_connect(client, &parameters), 0);
  rdma_cm_event* request = nullptr;
  if (rdma_get_cm_event(listener->channel, &request) != 0) std::abort();
  server = request->id;
  rdma_ack_cm_event(request);
  add_qp(server);
  EXPECT_EQ(rdma_accept(server, &parameters), 0);
  EXPECT_EQ(NextEvent(client->channel), RDMA_CM_EVENT_ESTABLISHED);
  EXPECT_EQ(NextEvent(server->channel), RDMA_CM_EVENT_ESTABLISHED);
}

long StatusField(const std::string& name, const std::string& process) {
  const std::string status = ReadFile("/proc/" + process + "/status");
  return std::stol(status.substr(status.find("\n" + name + ":") + name.size() + 2));
}

}  // namespace rdmashim::test
