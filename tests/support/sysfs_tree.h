// Made-up /sys trees, laid out as the kernel's are.
#pragma once

#include <string>

namespace rdmashim::test {

class SysfsTree {
 public:
  // Adds to `top`/sys and `top`/proc, which may hold a capture.
  explicit SysfsTree(std::string top);

  [[nodiscard]] std::string sys() const { return top_ + "/sys"; }

  // Each returns the new folder. `parent` is such a folder.
  std::string AddHostBridge(const std::string& bus);
  std::string AddBridge(const std::string& parent, const std::string& address, int numa);
  std::string AddGpu(const std::string& parent, const std::string& address, int numa);
  std::string AddNvSwitch(const std::string& parent, const std::string& address, int numa);
  std::string AddNic(const std::string& parent, const std::string& address, int numa);

  // Gives a function the next device, mlx5_N, and its netdev, ibN.
  void AddRdma(const std::string& function);
  static std::string GuidOf(int device);

  // What a capture lacks: /sys/class/pci_bus and /sys/class/infiniband_verbs.
  void CompleteCapture();

  // Two sockets with two switches each, and on each switch two leaf switches with a GPU and a NIC:
  // GPU N is next to mlx5_N. mlx5_8 and mlx5_9 are VFs of mlx5_0, and there are two NVSwitches.
  void AddTrainingHost();

  // What a training host does not have. mlx5_0 and a GPU are four switches deep. mlx5_1's function
  // also has eth0, which is up. mlx5_2 and mlx5_3 are in the five-digit domain of a VMD controller.
  // scif0 has no uverbs node and no PCI function.
  void AddIrregularHost();

  // Four GPUs and four NICs as a hypervisor passes them through: no bridges, and a domain each.
  void AddCloudHost();

  // The functions of an NCCL hint file or of hwloc's XML.
  void AddFromXml(const std::string& xml);

 private:
  std::string AddFunction(const std::string& parent, const std::string& address, int numa,
                          const std::string& ids, const std::string& driver);
  void AddBus(const std::string& function);
  std::string AddClassDevice(const std::string& function, const std::string& name,
                             const std::string& kind);

  std::string top_;
  int gpus_ = 0;
  int nics_ = 0;
};

}  // namespace rdmashim::test
