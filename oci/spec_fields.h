// Reading the fields of an OCI spec. Each may throw nlohmann::json::exception.
#pragma once

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/json_integer.h"

namespace rdmashim::oci {

inline absl::Status Refuse(const std::string& why) {
  return absl::FailedPreconditionError("cannot confine this container: " + why);
}

// Go writes an absent value as null.
template <typename T>
T Field(const nlohmann::json& object, const char* key, T absent) {
  if (!object.contains(key) || object.at(key).is_null()) return absent;
  if constexpr (std::integral<T> && !std::same_as<T, bool>) {
    return IntegerIn<T>(object.at(key), key);
  } else {
    return object.at(key).get<T>();
  }
}

inline std::string Text(const nlohmann::json& object, const char* key) {
  return Field<std::string>(object, key, "");
}

inline bool HasOption(const nlohmann::json& mount, const std::string& option) {
  return std::ranges::count(Field<std::vector<std::string>>(mount, "options", {}), option) != 0;
}

inline bool IsReadOnly(const nlohmann::json& mount) {
  return (HasOption(mount, "ro") || HasOption(mount, "rro")) && !HasOption(mount, "rw") &&
         !HasOption(mount, "rrw");
}

inline bool IsBind(const nlohmann::json& mount) {
  return Text(mount, "type") == "bind" || HasOption(mount, "bind") || HasOption(mount, "rbind");
}

// Absolute, and without a slash at its end.
inline std::string Normal(const std::string& path) {
  const std::string normal = ("/" / std::filesystem::path(path) / "").lexically_normal();
  return normal.substr(0, std::max<size_t>(normal.size() - 1, 1));
}

}  // namespace rdmashim::oci
