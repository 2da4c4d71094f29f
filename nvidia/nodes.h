// The NVIDIA device nodes.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace rdmashim::nvidia {

enum class NodeKind : uint8_t {
  kGpu,
  kShared,  // serves every GPU: nvidiactl, UVM, NVLink and the NVSwitches
  kModeset,
  kCapability,
  kImexChannel,
  // These tie a file to the process that opens it, or pin its pages, and have no tables. They are
  // passed through or hidden.
  kStorage,
  kGdrcopy,
};

struct Node {
  NodeKind kind;
  unsigned minor;
  std::string path;
};

struct Major {
  unsigned number;
  std::string name;
};

// NVIDIA's character majors, given the text of /proc/devices.
std::vector<Major> NvidiaMajors(const std::string& devices);

std::optional<Node> FindNode(const std::vector<Major>& majors, dev_t number);

// One name of each shape, in /dev or a folder there.
std::vector<std::string> NodeNames();

}  // namespace rdmashim::nvidia
