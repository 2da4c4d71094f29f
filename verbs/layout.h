// Lays a decoded request out for the kernel, with every input before a boundary and every output
// attribute after it:
//
//   payloads | header | input attributes || output attributes
//   <------------- the head ------------> <---- the tail ---->
//
// The program can rewrite the tail, and so could put any input there that the running kernel knows,
// though the tables do not. So the tail has only mandatory outputs, which leaves no place to spare.
// A request may have one optional output besides. That straddles the boundary: its id is in the
// head, and its flags, which the kernel writes, are in the tail.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "verbs/request.h"

namespace rdmashim::verbs {

// The size of the whole head, and the distance from the header to the boundary.
size_t HeadBytes(const Request& request);
size_t HeaderToBoundary(const Request& request);

// Writes the head into the end of `area`, which the kernel will see ending at address `boundary`.
// `area` must hold HeadBytes.
void WriteHead(const Request& request, std::span<std::byte> area, uintptr_t boundary);

// Whether the kernel is given this output.
constexpr bool IsLaidOut(const Attribute& attribute) {
  return IsOutput(attribute.kind) && attribute.presence != Presence::kLeftOut;
}

// Writes the tail; and copies what the kernel made of it to the caller's own attributes.
void WriteTail(const Request& request, std::byte* tail);
void ReadTail(const Request& request, const std::byte* tail, ib_uverbs_attr* attrs);

// The space that an output takes when the broker runs the command. A new handle takes eight bytes.
constexpr size_t PackedBytes(const Attribute& attribute) {
  return attribute.kind == Kind::kOut         ? AlignPayload(attribute.wire.len)
         : attribute.kind == Kind::kNewHandle ? sizeof attribute.wire.data
                                              : 0;
}

// The space that a request's outputs take when packed in order.
size_t OutputBytes(const Request& request);

// One of them, within that space; empty if the request has none such.
std::span<std::byte> OutputOf(const Request& request, std::span<std::byte> outputs, uint16_t id);

}  // namespace rdmashim::verbs
