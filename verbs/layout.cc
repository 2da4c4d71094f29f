#include "verbs/layout.h"

#include <algorithm>
#include <cstring>

namespace rdmashim::verbs {
namespace {

constexpr size_t kBeforeFlags = offsetof(ib_uverbs_attr, flags);

const Attribute* Straddling(const Request& request) {
  return request.optional_output ? request.FindAttribute(*request.optional_output) : nullptr;
}

// Visits each output in the tail's order, with how many of its bytes are in the head.
template <typename Visitor>
void ForEachInTail(const Request& request, Visitor visit) {
  const Attribute* const first = Straddling(request);
  if (first != nullptr) visit(*first, kBeforeFlags);
  for (const Attribute& attribute : request.attributes) {
    if (IsLaidOut(attribute) && &attribute != first) visit(attribute, 0);
  }
}

}  // namespace

size_t HeaderToBoundary(const Request& request) {
  return sizeof(IoctlHeader) + request.attributes.inputs() * sizeof(ib_uverbs_attr) +
         (Straddling(request) != nullptr ? kBeforeFlags : 0);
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
  header.num_attrs = static_cast<uint16_t>(request.attributes.inputs() +
                                           std::ranges::count_if(request.attributes, IsLaidOut));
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
  if (const Attribute* first = Straddling(request)) std::memcpy(next, &first->wire, kBeforeFlags);
}

void WriteTail(const Request& request, std::byte* tail) {
  ForEachInTail(request, [&](const Attribute& output, size_t sealed) {
    const Bytes rest = BytesOf(output.wire).subspan(sealed);
    std::memcpy(tail, rest.data(), rest.size());
    tail += rest.size();
  });
}

void ReadTail(const Request& request, const std::byte* tail, ib_uverbs_attr* attrs) {
  ForEachInTail(request, [&](const Attribute& output, size_t sealed) {
    const size_t size = sizeof(ib_uverbs_attr) - sealed;
    std::memcpy(reinterpret_cast<std::byte*>(&attrs[output.index]) + sealed, tail, size);
    tail += size;
  });
}

size_t OutputBytes(const Request& request) {
  size_t size = 0;
  for (const Attribute& attribute : request.attributes) size += PackedBytes(attribute);
  return size;
}

std::span<std::byte> OutputOf(const Request& request, std::span<std::byte> outputs, uint16_t id) {
  for (const Attribute& attribute : request.attributes) {
    if (IsOutput(attribute.kind) && attribute.wire.attr_id == id) {
      return outputs.first(attribute.kind == Kind::kOut ? attribute.wire.len
                                                        : PackedBytes(attribute));
    }
    outputs = outputs.subspan(PackedBytes(attribute));
  }
  return {};
}

}  // namespace rdmashim::verbs
