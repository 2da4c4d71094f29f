// The file systems that are mounted, and those that will be.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace rdmashim::host {

struct Mount {
  // autofs itself is at this very point, and the real file system comes and goes on top of it.
  [[nodiscard]] bool IsDirectAutomount() const;

  std::string device;
  std::filesystem::path root;  // within its file system
  std::filesystem::path point;
  std::string type;
  std::string options;  // the file system's own
};

std::vector<Mount> ParseMounts(const std::string& mountinfo);
// This process's mounts; none if /proc cannot be read.
std::vector<Mount> ReadMounts();

// The folders directly in / that the table at `fstab` names, and that are not among `mounts`.
std::vector<std::string> UnmountedInRoot(const std::string& fstab,
                                         const std::vector<Mount>& mounts);

}  // namespace rdmashim::host
