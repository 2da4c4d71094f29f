#include "cli/device_notes.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "host/port.h"
#include "policy/path_settings.h"

namespace rdmashim::cli {

std::vector<std::string> NotesOnDevice(const policy::Layers& layers, const host::RdmaDevice& device,
                                       const verbs::Vendor& vendor) {
  using policy::Key;
  const policy::Policy& policy = layers.settings();
  const std::vector<host::Port> ports = host::Port::AllOf(device);
  std::vector<std::string> notes;
  const auto add = [&](const char* text) {
    notes.push_back(absl::StrCat("on ", device.name, ", ", text));
  };

  if (vendor.own_address_handles == verbs::OwnHandles::kAlways ||
      (vendor.own_address_handles == verbs::OwnHandles::kOnInfiniBand &&
       std::ranges::any_of(ports, &host::Port::IsInfiniBand))) {
    if (policy.Restricts(Key::kAhs))
      add("rdma.limits.ahs does not hold, as the library makes address handles itself");
    if (policy.RestrictsPaths() &&
        (policy[Key::kQpTypes].number & (policy::kUd | policy::kDriverType)) != 0) {
      add("the path rules do not hold for address handles even in an honest program, as the "
          "library makes those itself");
    }
  }
  const bool sets_levels = policy.Restricts(Key::kSetServiceLevel);
  if (policy::KeepsHostIndexes(layers, vendor)) {
    if (policy.Restricts(Key::kSetGid) && !std::ranges::all_of(ports, &host::Port::IsInfiniBand)) {
      add("rdma.set.gid keeps the host's index and only hides the others, as UD, DC or unvetted "
          "DEVX hand an index to the NIC with no command; allow none of those to have 0 to 3");
    }
    if (policy.Restricts(Key::kSetTrafficClass) || sets_levels) {
      add("UD, DC and unvetted DEVX keep the traffic class and service level that the program asks "
          "for, as its library writes those itself");
    }
  }
  if (sets_levels && vendor.library_writes == verbs::LibraryWrites::kLevelsToo) {
    add("rdma.set.service_level may not hold, as the library also writes the level that the "
        "program asks for into each doorbell");
  }
  if (vendor.driver == RDMA_DRIVER_MLX5 && policy[Key::kDevx].number == policy::kDevxVetted &&
      policy.Restricts(Key::kPeers) && !std::ranges::all_of(ports, &host::Port::IsInfiniBand)) {
    add("rdma.peers holds for a DEVX QP's IP address, but the program picks the MAC address that "
        "its frames go to");
  }
  if (vendor.writes_read_only_pages) {
    add("some kernels let the NIC write to a queue in read-only memory; there a hostile program "
        "can alter any file that it can read, and no rule holds against it");
  }
  return notes;
}

}  // namespace rdmashim::cli
