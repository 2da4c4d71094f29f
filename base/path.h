// Paths as text. Nothing here touches a file.
#pragma once

#include <string>
#include <string_view>

namespace rdmashim {

inline std::string BaseName(const std::string& path) { return path.substr(path.rfind('/') + 1); }
inline std::string ParentOf(const std::string& path) {
  const size_t slash = path.rfind('/');
  return slash == std::string::npos ? "" : path.substr(0, slash);
}

inline bool IsWithin(std::string_view path, std::string_view folder) {
  return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

}  // namespace rdmashim
