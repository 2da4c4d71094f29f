// Using the stand-in NIC and GPUs of tests/standin.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <span>
#include <string>

#include "dmabuf/abi.h"
#include "nvidia/abi.h"
#include "tests/guest/fixture.h"

namespace rdmashim::test {

inline constexpr const char* kStandInNic = "standin0";
// The driver's minors are the other way round.
inline constexpr const char* kGpu0 = "/dev/nvidia1";
inline constexpr const char* kGpu1 = "/dev/nvidia0";

// Loads the modules for as long as it lives.
class StandIns {
 public:
  explicit StandIns(const std::string& driver = "580.142", const std::string& nic_parameters = "");

 private:
  HostChange modules_;
};

// What the stand-in driver says of itself.
long GpuBytesAllocated();
long GpuRequestsServed();
long GpuCallsWith(uint32_t subcommand);
struct GpuObject {
  uint32_t handle = 0;
  pid_t maker = 0;
  std::string cgroup;
  uint64_t pinnable_at = 0;  // by another driver, for this process
};
GpuObject FindGpuObject(uint32_t handle);
// One of the stand-in NIC's parameters, some of which say what it has been given.
long NicParameter(const std::string& name);
std::vector<uint8_t> NicBytes(const std::string& name);

// The argument of an export, in the layout of this size.
struct Export {
  explicit Export(size_t layout_size = 2608) : size(layout_size) {}

  void Add(uint32_t handle, uint64_t offset, uint64_t length);
  [[nodiscard]] uint32_t request() const {
    return nvidia::EscapeRequest(0xd9, static_cast<uint32_t>(size));
  }
  [[nodiscard]] uint32_t status() const { return words[size / 4 - 2]; }
  dmabuf::ExportHead& head() { return *reinterpret_cast<dmabuf::ExportHead*>(words.data()); }

  size_t size;
  alignas(8) std::array<uint32_t, 652> words{};
};

// What libcuda would do. Results are the driver's status.
struct GpuClient {
  explicit GpuClient(const char* gpu_path = kGpu0);

  [[nodiscard]] uint32_t Control(uint32_t cmd, void* params = nullptr, uint32_t size = 0) const;
  [[nodiscard]] uint32_t Alloc(uint32_t object_class, uint32_t object = 0, uint64_t size = 0) const;

  // Allocates video memory under this handle, and maps it.
  std::span<char> Memory(uint32_t object, size_t size);

  // Of one whole object.
  [[nodiscard]] Export Request(uint32_t object, size_t size, size_t layout = 2608) const;
  // Returns the dma-buf, or -1.
  [[nodiscard]] int ExportWhole(uint32_t object, size_t size) const;

  int control;
  int gpu;
  uint32_t gpu_minor;
  uint32_t client = 0;
  std::vector<UniqueFd> mapped;
};

// Moves a QP to RTR. Returns modify_qp's errno.
int MoveToLid(ibv_qp* qp, uint16_t lid, uint8_t service_level = 0, uint32_t peer_qp = 0);

// Two connected QPs on the stand-in NIC, and a registered buffer of host memory.
struct StandInLink {
  StandInLink();

  // Between the host buffer and a region. Returns the completion's status.
  ibv_wc_status Transfer(ibv_wr_opcode opcode, const ibv_mr* remote, uint64_t address,
                         uint32_t size);

  ibv_context* context;
  ibv_pd* pd;
  ibv_cq* cq;
  std::array<ibv_qp*, 2> qps{};
  std::vector<char> host = std::vector<char>(1 << 16);
  ibv_mr* host_mr;
};

inline constexpr int kReadWrite =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;

}  // namespace rdmashim::test
