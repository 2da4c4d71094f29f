// Commands written out by hand, for tests that go past libibverbs. They point into themselves, so
// they must not be copied.
#pragma once

#include <rdma/rdma_cma.h>

#include "verbs/builder.h"

namespace rdmashim::test {

struct GetContext {
  verbs::Builder ioctl{RDMA_DRIVER_RXE, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT};
};

template <typename Command, typename Response, uint32_t kNumber>
struct Invoked {
  Invoked() {
    ioctl.In(UVERBS_ATTR_CORE_IN, verbs::BytesOf(command)).Out(UVERBS_ATTR_CORE_OUT, response);
  }
  Invoked(const Invoked&) = delete;
  Invoked& operator=(const Invoked&) = delete;
  ~Invoked() = default;

  verbs::Builder ioctl = verbs::Builder::Legacy(RDMA_DRIVER_RXE, kNumber);
  // As bytes, because the kernel's structs end in flexible arrays.
  alignas(8) std::array<std::byte, sizeof(Command)> command_bytes{};
  alignas(8) std::array<std::byte, sizeof(Response)> response_bytes{};
  Command& command = *reinterpret_cast<Command*>(command_bytes.data());
  Response& response = *reinterpret_cast<Response*>(response_bytes.data());
};

using AllocPd = Invoked<ib_uverbs_alloc_pd, ib_uverbs_alloc_pd_resp, IB_USER_VERBS_CMD_ALLOC_PD>;
using RegMr = Invoked<ib_uverbs_reg_mr, ib_uverbs_reg_mr_resp, IB_USER_VERBS_CMD_REG_MR>;

struct Destroy {
  Destroy(uint16_t object, uint16_t method, uint32_t handle)
      : ioctl(RDMA_DRIVER_RXE, object, method) {
    ioctl.Handle(0, handle);
  }
  verbs::Builder ioctl;
};

// alloc_pd in the form that is written to the fd.
struct WrittenAllocPd {
  static constexpr size_t kSize = 16;
  ib_uverbs_cmd_hdr header = {IB_USER_VERBS_CMD_ALLOC_PD, kSize / 4, 1};
  uint32_t* response = &handle;
  uint32_t handle = UINT32_MAX;
};

// rdma_ucm_cmd_hdr and rdma_ucm_create_id, whose header cannot be included beside librdmacm's.
struct WrittenCreateId {
  static constexpr size_t kSize = 32;
  uint32_t command = 0;
  uint16_t in = 24;
  uint16_t out = 4;
  uint64_t uid = 0;
  uint32_t* response = &id;
  uint64_t port_space = RDMA_PS_TCP;
  uint32_t id = UINT32_MAX;
};

}  // namespace rdmashim::test
