// Requests as they stand in a mailbox.
#pragma once

#include <vector>

#include "verbs/builder.h"
#include "verbs/request.h"

namespace rdmashim::test {

// Packs an ioctl and its payloads as the shim does, and decodes it.
class Wire {
 public:
  explicit Wire(const verbs::Builder& ioctl) : bytes_(1 << 17) {
    std::memcpy(bytes_.data(), &ioctl, sizeof ioctl);
    error = verbs::DecodeVerbs(bytes_, request);
    if (error) return;
    for (const verbs::Attribute& attribute : request.attributes) {
      if (attribute.payload.empty()) continue;
      std::memcpy(const_cast<std::byte*>(attribute.payload.data()),
                  reinterpret_cast<const void*>(attribute.wire.data),  // NOLINT(*-int-to-ptr)
                  attribute.payload.size());
    }
  }

  [[nodiscard]] verbs::Bytes used() const { return std::span(bytes_).first(request.size); }

  verbs::DecodeError error;
  verbs::Request request;

 private:
  std::vector<std::byte> bytes_;
};

// A legacy command with room for any response.
template <typename Command>
Wire Legacy(uint32_t number, const Command& command, uint32_t driver = RDMA_DRIVER_RXE,
            verbs::Bytes payload = {}) {
  auto ioctl = verbs::Builder::Legacy(driver, number);
  ioctl.In(UVERBS_ATTR_CORE_IN, verbs::BytesOf(command)).Add(UVERBS_ATTR_CORE_OUT, 512, 0);
  if (!payload.empty()) ioctl.In(UVERBS_ATTR_UHW_IN, payload);
  return Wire(ioctl);
}

}  // namespace rdmashim::test
