#include "host/mounts.h"

#include <mntent.h>

#include <algorithm>
#include <memory>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/files.h"

namespace rdmashim::host {

bool Mount::IsDirectAutomount() const {
  return type == "autofs" && absl::StrContains("," + options + ",", ",direct,");
}

std::vector<Mount> ParseMounts(const std::string& mountinfo) {
  std::vector<Mount> mounts;
  for (const absl::string_view line : absl::StrSplit(mountinfo, '\n')) {
    const std::vector<std::string> fields = absl::StrSplit(line, ' ');
    const auto dash = std::ranges::find(fields, "-");
    if (dash - fields.begin() < 6 || fields.end() - dash < 2) continue;
    std::string root;
    std::string point;
    absl::CUnescape(fields[3], &root);  // the kernel writes white space as octal escapes
    absl::CUnescape(fields[4], &point);
    mounts.push_back({fields[2], root, point, dash[1], fields.back()});
  }
  return mounts;
}

std::vector<Mount> ReadMounts() {
  return ParseMounts(ReadWholeFile("/proc/self/mountinfo").value_or(""));
}

std::vector<std::string> UnmountedInRoot(const std::string& fstab,
                                         const std::vector<Mount>& mounts) {
  std::vector<std::string> points;
  const std::unique_ptr<FILE, int (*)(FILE*)> table(setmntent(fstab.c_str(), "re"), endmntent);
  while (const mntent* entry = table ? getmntent(table.get()) : nullptr) {
    const std::filesystem::path point = (std::filesystem::path(entry->mnt_dir) / "").parent_path();
    if (point.has_relative_path() && point.parent_path() == "/" &&
        std::ranges::count(mounts, point, &Mount::point) == 0) {
      points.push_back(point);
    }
  }
  return points;
}

}  // namespace rdmashim::host
