// MessagePack for structs that have RDMASHIM_FIELDS, and for variants of them. It is slow to
// compile, so only a folder's file of messages includes it.
#pragma once

#define MSGPACK_NO_BOOST
#include <algorithm>
#include <msgpack.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

namespace rdmashim::control {

template <typename T>
using IfStruct = std::void_t<decltype(std::declval<T&>().Fields())>;

}  // namespace rdmashim::control

// A struct travels as the array of its fields.
namespace msgpack {
MSGPACK_API_VERSION_NAMESPACE(MSGPACK_DEFAULT_API_NS) {
  template <typename T>
  struct adaptor::pack<T, rdmashim::control::IfStruct<T>> {
    template <typename Stream>
    packer<Stream>& operator()(packer<Stream>& out, const T& value) const {
      return out.pack(value.Fields());
    }
  };

  template <typename T>
  struct adaptor::convert<T, rdmashim::control::IfStruct<T>> {
    const msgpack::object& operator()(const msgpack::object& in, T& value) const {
      auto fields = value.Fields();
      if (in.type != type::ARRAY || in.via.array.size != std::tuple_size_v<decltype(fields)>)
        throw type_error();
      const msgpack::object* next = in.via.array.ptr;
      std::apply([&](auto&... field) { ((next++)->convert(field), ...); }, fields);
      return in;  // NOLINT(*-const-ref-from-parameter): as msgpack requires
    }
  };
}
}  // namespace msgpack

namespace rdmashim::control {

template <typename Variant>
std::string Pack(const Variant& message) {
  constexpr size_t kUsualBytes = 512;
  msgpack::sbuffer bytes(kUsualBytes);
  std::visit(
      [&](const auto& one) { msgpack::pack(bytes, std::forward_as_tuple(message.index(), one)); },
      message);
  return {bytes.data(), bytes.size()};
}

// Nothing if it is malformed.
template <typename Variant>
std::optional<Variant> Unpack(std::string_view bytes) try {
  // An array's length sizes an allocation before its elements are read.
  const size_t most = std::min<size_t>(bytes.size(), 1 << 20);
  constexpr size_t kDeepest = 10;
  const msgpack::unpack_limit limit(most, most, bytes.size(), bytes.size(), 0, kDeepest);
  // The tree points into `bytes`, and a small message's is taken from malloc's per-thread cache.
  constexpr size_t kChunkBytes = 1000;
  msgpack::zone zone(std::max(kChunkBytes, std::min<size_t>(bytes.size(), 1 << 16)));
  const auto in_place = [](msgpack::type::object_type, size_t, void*) { return true; };
  const msgpack::object tree =
      msgpack::unpack(zone, bytes.data(), bytes.size(), in_place, nullptr, limit);
  const auto [index, body] = tree.as<std::pair<size_t, msgpack::object>>();
  std::optional<Variant> message;
  [&]<size_t... kIndex>(size_t wanted, std::index_sequence<kIndex...> /*all*/) {
    ((kIndex == wanted ? void(message.emplace(std::in_place_index<kIndex>)) : void()), ...);
  }(index, std::make_index_sequence<std::variant_size_v<Variant>>());
  if (message) std::visit([from = body](auto& one) { from.convert(one); }, *message);
  return message;
} catch (const msgpack::unpack_error&) {
  return std::nullopt;
} catch (const msgpack::type_error&) {
  return std::nullopt;
}

}  // namespace rdmashim::control
