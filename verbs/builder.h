// Builds a uverbs ioctl on the stack, as libibverbs does.
#pragma once

#include <array>
#include <cstdint>

#include "verbs/abi.h"

namespace rdmashim::verbs {

// Its address is the ioctl's argument. It keeps pointers to the buffers that it is given.
struct Builder {
  Builder(uint32_t driver, uint16_t object, uint16_t method)
      : header{sizeof(IoctlHeader), object, method, 0, 0, driver, 0} {}

  static Builder Legacy(uint32_t driver, uint32_t command) {
    Builder builder(driver, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE);
    builder.Constant(UVERBS_ATTR_WRITE_CMD, command);
    return builder;
  }

  Builder& Add(uint16_t id, size_t length, uint64_t data) {
    ib_uverbs_attr& attr = attrs[header.num_attrs++];
    attr.attr_id = id;
    attr.len = static_cast<uint16_t>(length);
    attr.flags = UVERBS_ATTR_F_MANDATORY;
    attr.data = data;
    header.length += sizeof attr;
    return *this;
  }
  Builder& Constant(uint16_t id, uint64_t value) { return Add(id, sizeof value, value); }
  Builder& Handle(uint16_t id, uint64_t handle) { return Add(id, 0, handle); }

  Builder& In(uint16_t id, Bytes bytes) {
    const bool inlined = bytes.size() <= sizeof(uint64_t);
    return Add(id, bytes.size(),
               inlined ? Load<uint64_t>(bytes) : reinterpret_cast<uintptr_t>(bytes.data()));
  }

  template <typename T>
  Builder& Out(uint16_t id, T& buffer) {
    return Add(id, sizeof buffer, reinterpret_cast<uintptr_t>(&buffer));
  }

  IoctlHeader header;
  std::array<ib_uverbs_attr, 16> attrs{};
};

}  // namespace rdmashim::verbs
