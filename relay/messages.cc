#include "relay/messages.h"

#include "control/codec.h"

namespace rdmashim::relay {
namespace {

// Nothing is known of what its sender has done.
Failure Unreadable() {
  return {"a message of the agents' cannot be read; install one release of rdmashim everywhere",
          true};
}

}  // namespace

std::string Encode(const Message& message) { return kVersion + control::Pack(message); }

Message Decode(std::string_view bytes) {
  if (!bytes.starts_with(kVersion)) return Unreadable();
  return control::Unpack<Message>(bytes.substr(1)).value_or(Unreadable());
}

Failure AsFailure(Message unexpected) {
  auto* const failure = std::get_if<Failure>(&unexpected);
  return failure == nullptr ? Unreadable() : std::move(*failure);
}

}  // namespace rdmashim::relay
