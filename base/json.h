#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace rdmashim {

// Fields stay in the order in which they were added.
using Json = nlohmann::ordered_json;

// Prints the value as one line, whatever bytes its strings hold.
inline std::string Dump(const Json& json) {
  return json.dump(-1, ' ', true, Json::error_handler_t::replace);
}

// Parses untrusted text. Returns null if it is not JSON, or is nested deeply: copying and printing
// a value recurse, though parsing does not.
inline Json ParseShallow(std::string_view text) {
  constexpr int kDeepest = 8;
  bool too_deep = false;
  const auto shallow = [&](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    return !(too_deep |= depth > kDeepest);
  };
  Json json = Json::parse(text, shallow, false);
  return too_deep || json.is_discarded() ? Json() : std::move(json);
}

}  // namespace rdmashim
