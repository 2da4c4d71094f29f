// What a sandbox sees of /sys: the host's own tree, less what these rules take out.
//
// Nothing is copied, so what remains is at the host's paths, live, and fails as the kernel's files
// do. The broker writes the rules to a sealed memfd, and the shim reads them in place.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "sysfs_overlay/name_filter.h"

namespace rdmashim::sysfs {

// Below /sys/devices, folders of these names hold one folder for each RDMA device or node.
inline constexpr std::array<std::string_view, 3> kRdmaClasses = {"infiniband", "infiniband_verbs",
                                                                 "infiniband_mad"};

struct GidRange {
  std::array<uint8_t, 16> first;
  std::array<uint8_t, 16> last;
};

// The head of the rules. The arrays that it counts follow it, in this order. All zeros hides
// nothing. Allocates nothing.
struct View {
  // Whether the sandbox has a device whose folder has appeared since the start.
  using ShowsNewFolder = bool (*)(uint64_t inode);

  // `path` is canonical. Without `shows_new`, no new folder is shown.
  [[nodiscard]] bool Hides(std::string_view path, ShowsNewFolder shows_new = nullptr) const;
  [[nodiscard]] bool ShowsGid(const std::array<uint8_t, 16>& gid) const;

  [[nodiscard]] bool Watches(uint64_t inode) const {
    return lists_devices && (inode == watched_inodes[0] || inode == watched_inodes[1]);
  }

  NameFilter names;
  // Folders in which a device of any name may appear later.
  std::array<uint64_t, 2> watched_inodes;
  bool lists_devices;  // whether an RDMA device is hidden unless it is kept
  bool lists_gids;     // likewise
  bool sets_gid;       // whether the broker must be asked what each index has

  // Two more things that the shim needs before it has a session.
  bool is_one_rank;                    // the job's other ranks on this node are outside the sandbox
  std::array<char, 32> spare_folders;  // the path of confine::SpareFolders

  uint32_t kept_inodes;     // of the granted devices' folders, which a rename does not change
  uint32_t dropped_inodes;  // of the other devices'
  uint32_t gid_ranges;      // the GIDs that are shown
  uint32_t top_bytes;       // the path of /sys/devices
  uint32_t hidden_bytes;    // paths, each ended by a NUL; all below them is hidden too

 private:
  struct Arrays {
    std::span<const uint64_t> kept_inodes;
    std::span<const uint64_t> dropped_inodes;
    std::span<const GidRange> gids;
    std::string_view top;
    std::string_view hidden;
  };
  [[nodiscard]] Arrays arrays() const;
  [[nodiscard]] bool Keeps(std::string_view folder, ShowsNewFolder shows_new) const;
};

}  // namespace rdmashim::sysfs
