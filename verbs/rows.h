// Shorthand for writing the tables.
#pragma once

#include <cstddef>

#include "verbs/schema.h"

namespace rdmashim::verbs {

constexpr Param Attr(Kind kind, uint16_t id, const char* name) {
  return {.name = name, .attr = id, .kind = kind};
}
constexpr Param In(uint16_t id, const char* name = "") { return Attr(Kind::kIn, id, name); }
constexpr Param Handle(uint16_t id, const char* name = "") { return Attr(Kind::kHandle, id, name); }
constexpr Param Fd(uint16_t id, const char* name = "") { return Attr(Kind::kFd, id, name); }
constexpr Param Out(uint16_t id) { return Attr(Kind::kOut, id, ""); }
constexpr Param OptionalOut(uint16_t id) { return Out(id).Is(Presence::kOptional); }
constexpr Param New(uint16_t id) { return Attr(Kind::kNew, id, ""); }
constexpr Param Buffer(uint16_t id) { return In(id).As(Role::kBuffer); }

inline constexpr Param kPayloadIn = In(UVERBS_ATTR_UHW_IN).ZeroIfAbsent(0);
inline constexpr Param kPayloadOut = OptionalOut(UVERBS_ATTR_UHW_OUT);

constexpr Param Member(const char* name, size_t offset, size_t size,
                       uint16_t attr = UVERBS_ATTR_CORE_IN) {
  return {.name = name,
          .attr = attr,
          .kind = Kind::kMember,
          .offset = static_cast<uint16_t>(offset),
          .size = static_cast<uint16_t>(size)};
}

// A member of a core struct, or of a vendor's payload.
#define RDMASHIM_MEMBER(type, member) Member(#member, offsetof(type, member), sizeof(type::member))
#define RDMASHIM_PAYLOAD(type, member) \
  Member("uhw." #member, offsetof(type, member), sizeof(type::member), UVERBS_ATTR_UHW_IN)

constexpr Command Method(const char* name, uint16_t object, uint16_t method, Params params,
                         uint8_t driver = kAnyDriver) {
  return {.name = name, .key = MethodKey(object, method, driver), .params = params};
}

// A legacy command travels in INVOKE_WRITE, whose five attributes every such row has. The kernel
// insists on room for the response exactly if the command has one.
constexpr Command Invoked(const char* name, uint32_t command, size_t request_size,
                          size_t response_size, Presence response, Params params) {
  for (const Param& param : {In(UVERBS_ATTR_WRITE_CMD), In(UVERBS_ATTR_CORE_IN),
                             Out(UVERBS_ATTR_CORE_OUT).Is(response), kPayloadIn, kPayloadOut}) {
    params.push_back(param);
  }
  return {.name = name,
          .key = LegacyKey(command),
          .request_size = static_cast<uint16_t>(request_size),
          .response_size = static_cast<uint16_t>(response_size),
          .params = params};
}

constexpr Command Legacy(const char* name, uint32_t command, size_t request_size,
                         size_t response_size, Params params = {}) {
  return Invoked(name, command, request_size, response_size,
                 response_size == 0 ? Presence::kLeftOut : Presence::kMandatory, params);
}

// An extended command's structs may be cut anywhere, and the kernel reads the rest as zero.
constexpr Command Extended(const char* name, uint32_t command, Params params = {},
                           Presence response = Presence::kMandatory) {
  return Invoked(name, IB_USER_VERBS_CMD_FLAG_EXTENDED | command, sizeof(uint32_t), 0, response,
                 params);
}

}  // namespace rdmashim::verbs
