// Works out a sandbox's view from what it is granted.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "sysfs_overlay/view.h"

namespace rdmashim::sysfs {

struct Selection {
  std::string root = "/sys";                          // canonical; its last name is "sys"
  std::optional<std::vector<std::string>> devices{};  // RDMA devices; absent: all, later ones too
  std::optional<std::vector<GidRange>> gids{};
  std::vector<std::string> hidden_functions{};  // of GPUs and NVSwitches; canonical
  std::vector<std::string> hidden_paths{};      // anything else; canonical
  std::vector<std::string> node_names{};        // of nodes in /dev that the broker may hide
  bool expects_more = false;                    // a device that is to be shown may yet appear
  bool sets_gid = false;
  bool is_one_rank = false;
  std::string spare_folders{};
};

class BuiltView {
 public:
  explicit BuiltView(const Selection& selection);

  [[nodiscard]] const View& get() const { return *reinterpret_cast<const View*>(bytes_.data()); }
  [[nodiscard]] const std::vector<std::byte>& bytes() const { return bytes_; }
  // What is amiss in the host's tree, as far as it concerns a granted device.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  std::vector<std::byte> bytes_;
  std::vector<std::string> warnings_;
};

}  // namespace rdmashim::sysfs
