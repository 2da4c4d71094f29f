// Reads an integer from JSON that someone else wrote.
#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"

namespace rdmashim {

// Caught with the library's own complaints about a value's type.
struct BadInteger : nlohmann::json::exception {
  explicit BadInteger(const std::string& why) : exception(0, why.c_str()) {}
};

// get<T>() would cast: it wraps an integer that does not fit, and is undefined for such a float.
template <std::integral T, typename Json>
T IntegerIn(const Json& value, const char* name) {
  if (value.is_number_unsigned()
          ? std::in_range<T>(value.template get<uint64_t>())
          : value.is_number_integer() && std::in_range<T>(value.template get<int64_t>())) {
    return value.template get<T>();
  }
  throw BadInteger(absl::StrCat(name, " must be a whole number from ",
                                std::numeric_limits<T>::min(), " to ",
                                std::numeric_limits<T>::max()));
}

}  // namespace rdmashim
