// Reading /sys and /proc, where anything may vanish at any moment. Nothing here throws or fails:
// what cannot be read is empty.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace rdmashim::sysfs {

// An attribute's first line.
std::string ReadAttribute(const std::string& path);

// Sorted names.
std::vector<std::string> ListFolder(const std::string& path);
// Only those that are folders themselves, and no links.
std::vector<std::string> ListSubfolders(const std::string& path);

std::string Canonical(const std::string& path);

inline std::string BaseName(const std::string& path) { return path.substr(path.rfind('/') + 1); }
inline std::string ParentOf(const std::string& path) {
  const size_t slash = path.rfind('/');
  return slash == std::string::npos ? "" : path.substr(0, slash);
}

inline bool IsWithin(std::string_view path, std::string_view folder) {
  return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

}  // namespace rdmashim::sysfs
