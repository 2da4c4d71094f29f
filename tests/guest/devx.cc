#include "tests/guest/devx.h"

#include <gtest/gtest.h>

#include <fstream>

#include "tests/guest/standin.h"

namespace rdmashim::test {
namespace {

struct LayoutRow {
  std::string name;
  uint32_t value = 0;  // a constant, or a field's first bit
  uint32_t bits = 0;
};

LayoutRow FindInLayout(const std::string& name) {
  static const std::vector<LayoutRow> rows = [] {
    std::vector<LayoutRow> all;
    std::ifstream file("/proc/standin_nic_layout");
    for (LayoutRow row; file >> row.name >> row.value >> row.bits;) all.push_back(row);
    return all;
  }();
  const auto is_it = [&](const LayoutRow& row) { return ("." + row.name).ends_with("." + name); };
  if (std::ranges::count_if(rows, is_it) == 1) return *std::ranges::find_if(rows, is_it);
  ADD_FAILURE() << "the stand-in has not exactly one " << name;
  return {};
}

}  // namespace

uint32_t FirmwareConstant(const std::string& name) { return FindInLayout(name).value; }

Box::Box(const std::string& opcode, const Fields& fields) {
  Set("opcode", FirmwareConstant(opcode));
  for (const auto& [field, value] : fields) Set(field, value);
}

void Box::Set(const std::string& field, uint64_t value) {
  const LayoutRow row = FindInLayout(field);
  for (uint32_t bit = row.value + row.bits; bit-- > row.value; value >>= 1) {
    const unsigned mask = 0x80U >> bit % 8;
    bytes[bit / 8] = static_cast<uint8_t>((bytes[bit / 8] & ~mask) | ((value & 1) != 0 ? mask : 0));
  }
}

uint64_t Box::Get(const std::string& field) const {
  const LayoutRow row = FindInLayout(field);
  uint64_t value = 0;
  for (uint32_t bit = row.value; bit < row.value + row.bits; ++bit)
    value = value << 1 | (bytes[bit / 8] >> (7 - bit % 8) & 1U);
  return value;
}

Box LastInbox() {
  Box inbox;
  inbox.bytes = NicBytes("last_inbox");
  return inbox;
}

ibv_context* OpenDevx() {
  for (ibv_device** device = ibv_get_device_list(nullptr); *device != nullptr; ++device) {
    mlx5dv_context_attr attr = {.flags = MLX5DV_CONTEXT_FLAGS_DEVX, .comp_mask = 0};
    if (ibv_get_device_name(*device) == std::string(kStandInNic))
      return mlx5dv_open_device(*device, &attr);
  }
  return nullptr;
}

int General(ibv_context* context, const Box& inbox, Box* outbox) {
  Box unread;
  std::vector<uint8_t>& out = (outbox == nullptr ? unread : *outbox).bytes;
  return mlx5dv_devx_general_cmd(context, inbox.bytes.data(), inbox.bytes.size(), out.data(),
                                 out.size());
}

int Create(ibv_context* context, const Box& inbox) {
  Box outbox;
  return ErrorOf(mlx5dv_devx_obj_create(context, inbox.bytes.data(), inbox.bytes.size(),
                                        outbox.bytes.data(), 16));
}

DevxQp::DevxQp(ibv_context* context, const Fields& fields) {
  const Box inbox("CREATE_QP", fields);
  Box outbox;
  object = mlx5dv_devx_obj_create(context, inbox.bytes.data(), inbox.bytes.size(),
                                  outbox.bytes.data(), 16);
  error = ErrorOf(object);
  number = static_cast<uint32_t>(outbox.Get("create_qp_out.qpn"));
}

int DevxQp::Send(const Box& inbox, Box& outbox) const {
  const std::vector<uint8_t>& in = inbox.bytes;
  return verbs != nullptr
             ? mlx5dv_devx_qp_modify(verbs, in.data(), in.size(), outbox.bytes.data(), 16)
             : mlx5dv_devx_obj_modify(object, in.data(), in.size(), outbox.bytes.data(), 16);
}

int DevxQp::Modify(const std::string& opcode, const Fields& fields) const {
  Box inbox(opcode, fields);
  inbox.Set("init2rtr_qp_in.qpn", number);
  Box outbox;
  return Send(inbox, outbox);
}

int DevxQp::Connect(const Fields& fields) const {
  int result = Modify("2RST_QP");
  if (result == 0) result = Modify("RST2INIT_QP", {{"primary_address_path.vhca_port_num", 1}});
  if (result == 0) result = Modify("INIT2RTR_QP", fields);
  return result == 0 ? Modify("RTR2RTS_QP") : result;
}

}  // namespace rdmashim::test
