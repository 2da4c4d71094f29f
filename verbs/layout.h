// Lays a decoded request out for the kernel, with every input before a boundary and every output
// attribute after it:
//
//   payloads | header | input attributes || output attributes
//   <------------- the head ------------> <---- the tail ---->
//
// The kernel rejects a repeated attribute, so nothing in the tail can override the head.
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

// The space that a request's outputs take when packed in order, each aligned to 8.
size_t OutputBytes(const Request& request);

// One of them, within that space; empty if the request has none such.
std::span<std::byte> OutputOf(const Request& request, std::span<std::byte> outputs, uint16_t id);

}  // namespace rdmashim::verbs
