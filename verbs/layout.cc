#include "verbs/layout.h"

#include <algorithm>
#include <cstring>

namespace rdmashim::verbs {

size_t HeaderToBoundary(const Request& request) {
  const auto inputs = std::ranges::count_if(
      request.attributes, [](const Attribute& attribute) { return !IsOutput(attribute.kind); });
  return sizeof(IoctlHeader) + static_cast<size_t>(inputs) * sizeof(ib_uverbs_attr);
}

size_t HeadBytes(const Request& request) {
  size_t size = HeaderToBoundary(request);
  for (const Attribute& attribute : request.attributes) {
    size += AlignPayload(attribute.payload.size());
  }
  return size;
}

void WriteHead(const Request& request, std::span<std::byte> area, uintptr_t boundary) {
  std::byte* const end = area.data() + area.size();
  std::byte* payload = end - HeadBytes(request);
  std::byte* next = end - HeaderToBoundary(request);

  IoctlHeader header = request.header;
  header.num_attrs = static_cast<uint16_t>(request.attributes.size());
  header.length = static_cast<uint16_t>(sizeof header + header.num_attrs * sizeof(ib_uverbs_attr));
  std::memcpy(next, &header, sizeof header);
  next += sizeof header;

  for (const Attribute& attribute : request.attributes) {
    if (IsOutput(attribute.kind)) continue;
    ib_uverbs_attr wire = attribute.wire;
    if (!attribute.payload.empty()) {
      std::memcpy(payload, attribute.payload.data(), attribute.payload.size());
      wire.data = boundary - static_cast<uintptr_t>(end - payload);
      payload += AlignPayload(attribute.payload.size());
    }
    std::memcpy(next, &wire, sizeof wire);
    next += sizeof wire;
  }
}

size_t OutputBytes(const Request& request) {
  size_t size = 0;
  for (const Attribute& attribute : request.attributes) {
    if (attribute.kind == Kind::kOut) size += AlignPayload(attribute.wire.len);
  }
  return size;
}

std::span<std::byte> OutputOf(const Request& request, std::span<std::byte> outputs, uint16_t id) {
  for (const Attribute& attribute : request.attributes) {
    if (attribute.kind != Kind::kOut) continue;
    if (attribute.wire.attr_id == id) return outputs.first(attribute.wire.len);
    outputs = outputs.subspan(AlignPayload(attribute.wire.len));
  }
  return {};
}

}  // namespace rdmashim::verbs
