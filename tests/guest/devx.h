// DEVX programs, on stock libmlx5 and the stand-in NIC. Their opcodes and offsets are those of the
// kernel's mlx5_ifc.h, as the stand-in publishes them, and owe nothing to rdmashim's tables.
#pragma once

#include <infiniband/mlx5dv.h>

#include <string>
#include <utility>
#include <vector>

namespace rdmashim::test {

// An opcode such as "CREATE_QP", or a bit of a transition's mask.
uint32_t FirmwareConstant(const std::string& name);

// A field is named by the end of its path in mlx5_ifc.h, such as "primary_address_path.rlid".
using Fields = std::vector<std::pair<std::string, uint64_t>>;

struct Box {
  Box() = default;
  explicit Box(const std::string& opcode, const Fields& fields = {});

  // Of a field that is wider than the value, the low bits.
  void Set(const std::string& field, uint64_t value);
  [[nodiscard]] uint64_t Get(const std::string& field) const;

  std::vector<uint8_t> bytes = std::vector<uint8_t>(272);
};

// What firmware was last given.
Box LastInbox();

// Null if there is no DEVX context to be had.
ibv_context* OpenDevx();

// Each returns 0 or an errno.
int General(ibv_context* context, const Box& inbox, Box* outbox = nullptr);
int Create(ibv_context* context, const Box& inbox);

struct DevxQp {
  explicit DevxQp(ibv_context* context, const Fields& fields = {});
  // One that verbs made, which DEVX then moves.
  explicit DevxQp(ibv_qp* made) : verbs(made), number(made->qp_num) {}

  [[nodiscard]] int Modify(const std::string& opcode, const Fields& fields = {}) const;
  [[nodiscard]] int Send(const Box& inbox, Box& outbox) const;
  // From any state to RTS. `fields` go to INIT2RTR.
  [[nodiscard]] int Connect(const Fields& fields) const;

  mlx5dv_devx_obj* object = nullptr;
  ibv_qp* verbs = nullptr;
  uint32_t number = 0;
  int error = 0;  // of its creation
};

inline constexpr const char* kLid = "primary_address_path.rlid";

}  // namespace rdmashim::test
