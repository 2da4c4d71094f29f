// A command's bytes, typed by its row.
#pragma once

#include <bit>
#include <cstdint>
#include <memory>
#include <optional>

#include "verbs/schema.h"

namespace rdmashim::verbs {

struct Attribute {
  static constexpr uint16_t kAdded = 0xffff;

  ib_uverbs_attr wire{};
  Kind kind = Kind::kIn;
  Presence presence = Presence::kMandatory;
  uint16_t index = kAdded;  // its place in the caller's request
  uint8_t place = 0;        // its place among those that the tables know
  Bytes payload;            // of an input too long to be inline

  // The value of an input, a handle or an fd.
  [[nodiscard]] Bytes bytes() const {
    if (!payload.empty()) return payload;
    return BytesOf(wire.data).first(kind == Kind::kIn ? wire.len : sizeof wire.data);
  }
};

// As a List, but its unused room is not cleared, which would be a third of the cost of decoding.
class Attributes {
 public:
  Attributes() {}  // NOLINT(modernize-use-equals-default): the union would delete it
  // The attribute must be one that the tables know.
  void push_back(const Attribute& item) {
    std::construct_at(&items_[size_], item)->place = static_cast<uint8_t>(size_);
    ++size_;
    places_[HashAttribute(item.wire.attr_id)] = static_cast<uint8_t>(size_);
    if (!IsOutput(item.kind)) ++inputs_;
  }
  [[nodiscard]] const Attribute* Find(uint16_t id) const {
    const size_t place = places_[HashAttribute(id)];
    return place != 0 && items_[place - 1].wire.attr_id == id ? &items_[place - 1] : nullptr;
  }
  [[nodiscard]] const Attribute* begin() const { return items_.data(); }
  [[nodiscard]] const Attribute* end() const { return items_.data() + size_; }
  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] size_t inputs() const { return inputs_; }

 private:
  size_t size_ = 0;
  size_t inputs_ = 0;
  AttributeIndex places_{};
  union {
    std::array<Attribute, kMaxParams> items_;
  };
};

// Points into the buffer that it was decoded from.
struct Request {
  IoctlHeader header{};
  const Command* command = nullptr;
  const Extension* extension = nullptr;
  Attributes attributes;                    // those that the tables know
  std::optional<uint16_t> optional_output;  // its id
  size_t size = 0;                          // bytes of the buffer that it takes up

  // Visits some of the row's parameters, and then all of the vendor's.
  template <typename Visitor>
  void ForEachParam(ParamSet some, Visitor visit) const {
    for (; some != 0; some &= some - 1) visit(command->params.begin()[std::countr_zero(some)]);
    if (extension == nullptr) return;
    for (const Param& param : extension->params) visit(param);
  }

  // Most questions are about a role that the command lacks.
  [[nodiscard]] bool MayHave(Role role) const {
    return WithRole(role) != 0 || extension != nullptr;
  }

  [[nodiscard]] const Attribute* FindAttribute(uint16_t id) const { return attributes.Find(id); }
  // The last one, where there are several.
  [[nodiscard]] const Param* FindParam(Role role) const {
    const Param* found = nullptr;
    ForEachParam(WithRole(role), [&](const Param& param) {
      if (param.role == role) found = &param;
    });
    return found;
  }

  // A parameter's bytes; nothing if it is absent or the command's mask leaves it out.
  [[nodiscard]] std::optional<Bytes> Read(const Param& param) const;
  [[nodiscard]] std::optional<Bytes> Read(Role role) const {
    const Param* param = FindParam(role);
    return param == nullptr ? std::nullopt : Read(*param);
  }
  [[nodiscard]] std::optional<uint64_t> Number(Role role) const {
    return MayHave(role) ? ReadNumber(role) : std::nullopt;
  }

  // Visits the value of each parameter in this role that counts.
  template <typename Visitor>
  void ForEach(Role role, Visitor visit) const {
    ForEachParam(WithRole(role), [&](const Param& param) {
      if (param.role != role) return;
      if (const std::optional<Bytes> value = Read(param)) visit(param, *value);
    });
  }

  // Whether any parameter in this role has one of its bits set.
  [[nodiscard]] bool HasBitsOf(Role role) const { return MayHave(role) && ReadBits(role) != 0; }

  [[nodiscard]] bool Is(Key key) const { return command->key == key; }

 private:
  [[nodiscard]] ParamSet WithRole(Role role) const {
    return command->with_role[static_cast<size_t>(role)];
  }
  [[nodiscard]] std::optional<uint64_t> ReadNumber(Role role) const;
  [[nodiscard]] uint64_t ReadBits(Role role) const;
};

// Why some bytes are not a request.
struct DecodeError {
  int error = 0;                 // what the kernel would say
  const char* reason = nullptr;  // null: a library's routine probe, which is worth no message
  uint32_t subject = 0;          // the command or attribute that `reason` speaks of

  explicit operator bool() const { return error != 0; }
};

// Decodes an ioctl header, its attributes, and then the payload of each known input that is not
// inline, in order and aligned to 8. Payloads are located but not read, so the shim can decode
// first and then fill them in.
DecodeError DecodeVerbs(Bytes buffer, Request& request);
// The same for a request that is never laid out, and so may have several optional outputs.
DecodeError DecodeObservedVerbs(Bytes buffer, Request& request);

// Decodes an rdma_ucm_cmd_hdr, the command's whole struct, and then an option's value. As above,
// the value is not read. The struct becomes the attribute UVERBS_ATTR_CORE_IN, the value
// UVERBS_ATTR_UHW_IN, and the header's `out` the length of UVERBS_ATTR_CORE_OUT.
DecodeError DecodeCm(Bytes buffer, Request& request);

// Whether this is an empty post_send that any process may ring on the caller's behalf.
bool IsSharedDoorbell(const Request& request);

// Whether this registers the dma-buf -1, which can only fail. That is how NCCL asks whether a NIC
// takes dma-bufs.
inline bool IsDmabufProbe(const Request& request) {
  return static_cast<int32_t>(request.Number(Role::kDmabufFd).value_or(0)) == -1 &&
         request.command->creates == Resource::kMr;
}

// The port and the index that QUERY_GID_ENTRY asks for.
inline std::pair<uint32_t, uint32_t> SlotOfGidQuery(const Request& request) {
  const auto number = [&](uint16_t id) {
    const Attribute* const attribute = request.FindAttribute(id);
    return attribute == nullptr ? 0 : Load<uint32_t>(attribute->bytes());
  };
  return {number(UVERBS_ATTR_QUERY_GID_ENTRY_PORT), number(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX)};
}

// Where a request's next payload goes.
constexpr size_t AlignPayload(size_t offset) { return (offset + 7) / 8 * 8; }

}  // namespace rdmashim::verbs
