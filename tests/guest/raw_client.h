// A client of the broker that is not the shim, and keeps to the protocol only as far as it likes.
#pragma once

#include <cstdint>

#include "protocol/call.h"
#include "protocol/mailbox.h"
#include "verbs/builder.h"

namespace rdmashim::test {

// Results are values, or minus an errno.
class RawClient {
 public:
  // Starts a session. The process must not use RDMA through the shim as well.
  RawClient() : RawClient(Attach()) {}
  explicit RawClient(int session_mailbox);
  static int Attach();

  // Maps one slot of the window, as the shim would.
  void MapSlot(size_t index) const;

  long Call(protocol::Op op, int fd, uint64_t operand = 0);

  // Opens a node, and gives it a context. Needs the slot mapped.
  int OpenContext(const char* path);
  int Open(const char* path);

  // Puts a request into the mailbox, and returns the address that its ioctl must name.
  uintptr_t Stage(const verbs::Builder& ioctl) const;
  // Also fills the tail, and makes the call.
  long Sealed(int fd, const verbs::Builder& ioctl);
  long InBroker(int fd, const verbs::Builder& ioctl);

  [[nodiscard]] protocol::Slot& mail() const { return mailbox->slots[slot]; }
  [[nodiscard]] ib_uverbs_attr* tail() const;

  protocol::Mailbox* mailbox = nullptr;
  int mailbox_fd = -1;
  int window_fd = -1;
  uint64_t session = 0;
  uint8_t slot = 0;
  uint64_t sequence = 0;
};

inline void* At(uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace rdmashim::test
