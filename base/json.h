#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace rdmashim {

// Fields stay in the order in which they were added.
using Json = nlohmann::ordered_json;

// One line, whatever bytes the strings in it hold.
inline std::string Dump(const Json& json) {
  return json.dump(-1, ' ', true, Json::error_handler_t::replace);
}

}  // namespace rdmashim
