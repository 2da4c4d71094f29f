// Small pieces of verbs and rdma_cm programs.
#pragma once

#include <infiniband/verbs.h>
#include <netinet/in.h>
#include <rdma/rdma_cma.h>

#include <array>
#include <string>
#include <vector>

namespace rdmashim::test {

inline constexpr const char* kAddress0 = "192.0.2.1";     // rxe0's
inline constexpr const char* kAddress1 = "198.51.100.1";  // rxe1's
inline constexpr const char* kNode0 = "/dev/infiniband/uverbs0";
inline constexpr const char* kNode1 = "/dev/infiniband/uverbs1";
inline constexpr const char* kCmNode = "/dev/infiniband/rdma_cm";
inline constexpr const char* kOnlyRxe0 = "rdma.devices = 'rxe0'\n";
inline constexpr const char* kObserve = "mode = 'observe'\n";
inline constexpr uint8_t kIpv4GidIndex = 1;

// Bodies run in processes of their own, so objects are freed only where a test is about that.

// Aborts if the device cannot be opened.
ibv_context* OpenDevice(const std::string& name = "rxe0");

std::vector<std::string> DeviceNames();

ibv_qp* CreateQp(ibv_pd* pd, ibv_cq* cq, ibv_qp_type type = IBV_QPT_RC, ibv_srq* srq = nullptr);

ibv_qp* CreateReadyUdQp(ibv_pd* pd, ibv_cq* cq);

// Each returns modify_qp's errno.
int MoveToInit(ibv_qp* qp, unsigned access = 0);
int MoveToRtr(ibv_qp* qp, uint32_t peer_qp, const char* peer_address = kAddress0,
              uint32_t first_psn = 0);
int MoveToRtr(ibv_qp* qp, uint32_t peer_qp, const ibv_ah_attr& path, uint32_t first_psn = 0);
int MoveToRts(ibv_qp* qp, uint32_t first_psn = 0);
// Resets it, and connects it to itself.
int ConnectToItself(ibv_qp* qp, const char* address = kAddress0, uint32_t first_psn = 0);

// An RDMA write of a region's bytes onto themselves, or of none. Returns post_send's errno.
int PostWrite(ibv_qp* qp, const ibv_mr* region = nullptr);

// One of the counters of rxe0, such as "sent_pkts".
long PortCounter(const std::string& name);

ibv_ah_attr PathTo(const char* address);
// As query_qp gives it.
ibv_ah_attr PathOf(ibv_qp* qp);

// Two RC queue pairs that are connected to each other.
struct Loopback {
  explicit Loopback(bool events = false, bool shared_receive = false, const char* device = "rxe0",
                    const char* address = kAddress0);

  void PostReceive();
  // Returns post_send's errno.
  int PostSend(const std::string& text);
  // Waits for one message, and returns it.
  std::string Receive();
  std::string RoundTrip(const std::string& text);

  ibv_context* context;
  ibv_pd* pd = ibv_alloc_pd(context);
  ibv_comp_channel* channel = nullptr;
  ibv_cq* cq = nullptr;
  ibv_srq* srq = nullptr;
  ibv_qp* sender = nullptr;
  ibv_qp* receiver = nullptr;
  std::array<char, 64> inbox{};
  ibv_mr* mr = nullptr;
};

struct SocketAddress {
  SocketAddress(const char* address, uint16_t port);
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&value); }
  sockaddr_in value{};
};

rdma_cm_id* CreateId(rdma_event_channel* channel, rdma_port_space space = RDMA_PS_TCP);

// Waits for the channel's next event, acknowledges it, and returns its type; -1 if that fails.
int NextEvent(rdma_event_channel* channel);

// Resolves the address and the route, and sends a request. Returns 0, or the errno or the event
// (negated) that stopped it.
int Connect(rdma_cm_id* id, SocketAddress address, const std::string& private_data = "",
            uint32_t qp_number = 0);

// Two ids that are connected to each other, each with a QP and a channel of its own.
struct CmPair {
  explicit CmPair(SocketAddress address);

  rdma_cm_id* client = CreateId(rdma_create_event_channel());
  rdma_cm_id* server = nullptr;
};

// A number from /proc/self/status, such as VmPin's kilobytes.
long StatusField(const std::string& name, const std::string& process = "self");

}  // namespace rdmashim::test
