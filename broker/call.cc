#include "broker/call.h"

#include "broker/log.h"

namespace rdmashim::broker {

void Call::Tell(std::string_view message) const {
  if (message.empty()) return;
  if (session == nullptr) {
    Log(protocol::LogLevel::kWarn, message);
    return;
  }
  auto& line = mailbox().message;
  line[message.copy(line.data(), line.size() - 1)] = '\0';
}

}  // namespace rdmashim::broker
