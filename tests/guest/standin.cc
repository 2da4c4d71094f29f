#include "tests/guest/standin.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstring>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "tests/guest/rdma.h"

namespace rdmashim::test {

// A broker lets go of its files a moment after its program has gone.
StandIns::StandIns(const std::string& driver, const std::string& nic_parameters)
    : modules_("cd /run/standin; insmod standin_nic.ko " + nic_parameters +
                   "; insmod nvidia_peermem.ko; "
                   "insmod standin_gpu.ko version=" +
                   driver + "; chmod 666 /dev/infiniband/uverbs*",
               "for module in standin_nic nvidia_peermem standin_gpu; do "
               "while [ -e /sys/module/$module ] && ! rmmod $module 2>/dev/null; do sleep 0.1; "
               "done; done") {}

long GpuBytesAllocated() { return std::stol(ReadFile("/proc/driver/nvidia/standin")); }

long GpuRequestsServed() {
  const std::string counts = ReadFile("/proc/driver/nvidia/standin");
  return std::stol(counts.substr(counts.find(' ')));
}

long GpuCallsWith(uint32_t subcommand) {
  const std::string calls = ReadFile("/proc/driver/nvidia/calls");
  const std::string word = absl::StrCat(" ", absl::Hex(subcommand), " ");
  long count = 0;
  for (size_t at = 0; (at = calls.find(word, at + 1)) != std::string::npos;) ++count;
  return count;
}

GpuObject FindGpuObject(uint32_t handle) {
  std::istringstream lines(ReadFile("/proc/driver/nvidia/objects"));
  for (GpuObject one; lines >> one.handle >> one.maker >> one.cgroup >> one.pinnable_at;) {
    if (one.handle == handle) return one;
  }
  ADD_FAILURE() << "the driver has no object " << handle;
  return {};
}

std::vector<uint8_t> NicBytes(const std::string& name) {
  std::vector<uint8_t> bytes;
  std::istringstream list(ReadFile("/sys/module/standin_nic/parameters/" + name));
  for (std::string one; std::getline(list, one, ',');)
    bytes.push_back(static_cast<uint8_t>(std::stoi(one)));
  return bytes;
}

long NicParameter(const std::string& name) {
  return std::stol(ReadFile("/sys/module/standin_nic/parameters/" + name));
}

void Export::Add(uint32_t handle, uint64_t offset, uint64_t length) {
  const uint32_t index = head().numObjects++;
  const size_t offsets = size == 2608 ? 552 : 544;
  words[(size == 2608 ? 9 : 8) + index] = handle;
  std::memcpy(&words[offsets / 4 + 2 * index], &offset, sizeof offset);
  std::memcpy(&words[(offsets + 1024) / 4 + 2 * index], &length, sizeof length);
}

GpuClient::GpuClient(const char* gpu_path)
    : control(open("/dev/nvidiactl", O_RDWR)),
      gpu(open(gpu_path, O_RDWR)),
      gpu_minor(gpu_path[11] - '0') {
  std::array<uint32_t, 8> words = {0, 0, 0, 0x41};
  EXPECT_EQ(ioctl(control, nvidia::EscapeRequest(0x2b, sizeof words), words.data()), 0) << errno;
  client = words[2];
}

uint32_t GpuClient::Control(uint32_t cmd, void* params, uint32_t size) const {
  nvidia::Control call = {client, client, cmd, 0, reinterpret_cast<uintptr_t>(params), size, 0};
  EXPECT_EQ(ioctl(control, nvidia::kControlRequest, &call), 0) << errno;
  return call.status;
}

uint32_t GpuClient::Alloc(uint32_t object_class, uint32_t object, uint64_t size) const {
  std::array<uint32_t, 12> words = {client, gpu_minor, object, object_class};
  const auto params = reinterpret_cast<uintptr_t>(&size);
  std::memcpy(&words[4], &params, sizeof params);
  EXPECT_EQ(ioctl(control, nvidia::EscapeRequest(0x2b, sizeof words), words.data()), 0) << errno;
  return words[10];
}

std::span<char> GpuClient::Memory(uint32_t object, size_t size) {
  EXPECT_EQ(Alloc(0x40, object, size), 0);
  const int fd = mapped.emplace_back(open(gpu_minor == 1 ? kGpu0 : kGpu1, O_RDWR)).get();
  std::array<uint32_t, 14> words = {client, 0, object};
  words[12] = static_cast<uint32_t>(fd);
  EXPECT_EQ(ioctl(control, nvidia::EscapeRequest(0x4e, sizeof words), words.data()), 0);
  EXPECT_EQ(words[10], 0);
  return {static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)), size};
}

Export GpuClient::Request(uint32_t object, size_t size, size_t layout) const {
  Export request(layout);
  request.head() = {-1, client, 1, 0, 0, size};
  request.Add(object, 0, size);
  return request;
}

int GpuClient::ExportWhole(uint32_t object, size_t size) const {
  Export request = Request(object, size);
  EXPECT_EQ(ioctl(gpu, request.request(), request.words.data()), 0) << errno;
  return request.head().fd;
}

int MoveToLid(ibv_qp* qp, uint16_t lid, uint8_t service_level, uint32_t peer_qp) {
  ibv_qp_attr attr{};
  attr.qp_state = IBV_QPS_RTR;
  attr.path_mtu = IBV_MTU_1024;
  attr.dest_qp_num = peer_qp;
  attr.ah_attr.dlid = lid;
  attr.ah_attr.sl = service_level;
  attr.ah_attr.port_num = 1;
  return ibv_modify_qp(qp, &attr,
                       IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                           IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
}

StandInLink::StandInLink()
    : context(OpenDevice(kStandInNic)),
      pd(ibv_alloc_pd(context)),
      cq(ibv_create_cq(context, 16, nullptr, nullptr, 0)),
      host_mr(ibv_reg_mr(pd, host.data(), host.size(), IBV_ACCESS_LOCAL_WRITE)) {
  for (ibv_qp*& qp : qps) qp = CreateQp(pd, cq);
  for (const size_t side : {0, 1}) {
    EXPECT_EQ(MoveToInit(qps[side]), 0);
    EXPECT_EQ(MoveToLid(qps[side], 7, 0, qps[1 - side]->qp_num), 0);
    EXPECT_EQ(MoveToRts(qps[side]), 0);
  }
}

ibv_wc_status StandInLink::Transfer(ibv_wr_opcode opcode, const ibv_mr* remote, uint64_t address,
                                    uint32_t size) {
  ibv_sge piece = {reinterpret_cast<uintptr_t>(host.data()), size, host_mr->lkey};
  ibv_send_wr work{};
  work.sg_list = &piece;
  work.num_sge = 1;
  work.opcode = opcode;
  work.send_flags = IBV_SEND_SIGNALED;
  work.wr.rdma = {address, remote->rkey};
  ibv_send_wr* bad = nullptr;
  ibv_wc done{};
  if (ibv_post_send(qps[0], &work, &bad) != 0) return IBV_WC_GENERAL_ERR;
  // No system call, as a test counts them.
  for (long spins = 0; ibv_poll_cq(cq, 1, &done) == 0; ++spins) {
    if (spins > 200'000'000) return IBV_WC_RESP_TIMEOUT_ERR;
  }
  return done.status;
}

}  // namespace rdmashim::test
