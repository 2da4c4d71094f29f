#include "sysfs_overlay/view.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/path.h"

namespace rdmashim::sysfs {
namespace {

constexpr size_t kNone = std::string_view::npos;

// Whether `path` is, or lies below, one in the list.
bool IsWithinAny(std::string_view path, std::string_view list) {
  while (!list.empty()) {
    const std::string_view folder = {list.begin(), std::ranges::find(list, '\0')};
    if (IsWithin(path, folder)) return true;
    list.remove_prefix(folder.size() + 1);
  }
  return false;
}

// The folder of the RDMA device or node that `path` lies in; empty if there is none.
std::string_view DeviceFolder(std::string_view path, std::string_view top) {
  for (size_t at = path.starts_with(top) ? top.size() - 1 : kNone; at != kNone;) {
    const size_t end = path.find('/', at + 1);
    if (end == kNone) break;
    const std::string_view name(&path[at + 1], end - at - 1);
    if (std::ranges::find(kRdmaClasses, name) != kRdmaClasses.end()) {
      return {path.begin(), std::min(path.find('/', end + 1), path.size())};
    }
    at = end;
  }
  return {};
}

}  // namespace

View::Arrays View::arrays() const {
  const auto* inodes = reinterpret_cast<const uint64_t*>(this + 1);
  const auto* gids = reinterpret_cast<const GidRange*>(inodes + kept_inodes + dropped_inodes);
  const auto* text = reinterpret_cast<const char*>(gids + gid_ranges);
  return {{inodes, kept_inodes},
          {inodes + kept_inodes, dropped_inodes},
          {gids, gid_ranges},
          {text, top_bytes},
          {text + top_bytes, hidden_bytes}};
}

// Not by path, as names and numbers pass from one device to another.
bool View::Keeps(std::string_view folder, ShowsNewFolder shows_new) const {
  std::array<char, 512> path{};
  struct stat status {};
  if (folder.size() >= path.size()) return false;
  std::memcpy(path.data(), folder.data(), folder.size());
  if (syscall(SYS_newfstatat, AT_FDCWD, path.data(), &status, 0) != 0) return false;
  if (std::ranges::count(arrays().kept_inodes, status.st_ino) != 0) return true;
  return std::ranges::count(arrays().dropped_inodes, status.st_ino) == 0 && shows_new != nullptr &&
         shows_new(status.st_ino);
}

bool View::Hides(std::string_view path, ShowsNewFolder shows_new) const {
  if (IsWithinAny(path, arrays().hidden)) return true;
  const std::string_view folder = lists_devices ? DeviceFolder(path, arrays().top) : "";
  return !folder.empty() && !Keeps(folder, shows_new);
}

bool View::ShowsGid(const std::array<uint8_t, 16>& gid) const {
  return !lists_gids || std::ranges::any_of(arrays().gids, [&](const GidRange& range) {
    return range.first <= gid && gid <= range.last;
  });
}

}  // namespace rdmashim::sysfs
