// Where things stand in the PCI tree. Every path is a canonical one below /sys/devices.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace rdmashim::host {

// Such as 0000:1a:00.0. A domain may have more digits.
bool IsPciAddress(std::string_view name);

// The PCI functions on the way to `path`, outermost first.
std::vector<std::string> PciChain(const std::string& path);

// The innermost of those, which for a subfunction is not its parent folder. Empty if there is none.
std::string PciFunctionOf(const std::string& path);

// The folder of the host bridge above `path`, such as /sys/devices/pci0000:00.
std::string HostBridgeOf(const std::string& path);

// -1 if the firmware does not say.
int NumaNodeOf(const std::string& function);

// The distances that `nvidia-smi topo -m` shows, nearest first.
enum class Distance : uint8_t { kPix, kPxb, kPhb, kNode, kSys };

struct DistanceInfo {
  const char* name;
  const char* meaning;
};
inline constexpr auto kDistances = std::to_array<DistanceInfo>({
    {"PIX", "through one PCIe switch at most"},
    {"PXB", "through several PCIe switches"},
    {"PHB", "through a host bridge"},
    {"NODE", "between host bridges of one NUMA node"},
    {"SYS", "between NUMA nodes"},
});
inline DistanceInfo InfoOf(Distance distance) { return kDistances[static_cast<size_t>(distance)]; }

Distance DistanceBetween(const std::string& function, const std::string& other);

}  // namespace rdmashim::host
