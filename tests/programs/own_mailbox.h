// For a confined program that lies to its broker.
#pragma once

#include <fstream>
#include <string>

#include "protocol/mailbox.h"

namespace rdmashim::test {

// Says that the QP which the caller has just made has this number.
inline void MisnameNewQp(uint32_t handle, uint32_t number) {
  std::ifstream maps("/proc/self/maps");
  std::string line;
  while (std::getline(maps, line) && line.find("mailbox") == std::string::npos) {
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  auto* mailbox = reinterpret_cast<protocol::Mailbox*>(std::stoul(line, nullptr, 16));
  for (protocol::Slot& slot : mailbox->slots) {
    if (slot.new_qp != 0) slot.new_qp = protocol::NewQp{handle, number}.Pack();
  }
}

}  // namespace rdmashim::test
