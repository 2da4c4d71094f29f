// The broker's side of one process's sealed window.
#pragma once

#include <sys/types.h>

#include <span>

#include "absl/status/statusor.h"
#include "base/shared_memory.h"

namespace rdmashim::broker {

class Window {
 public:
  static absl::StatusOr<Window> Create();

  [[nodiscard]] int fd() const { return memory_.fd(); }

  // A slot's sealed part, writable.
  [[nodiscard]] std::span<std::byte> Sealed(size_t slot) const;

  // Checks that the thread's address space shows that part, shared, at its fixed address. The
  // filter then keeps it there until the thread is gone. Nothing is remembered, because an exec,
  // which the broker does not see, gives the same thread another address space.
  [[nodiscard]] absl::Status CheckMapped(pid_t thread, size_t slot) const;

 private:
  Window(SharedMemory memory, dev_t device, ino_t inode)
      : memory_(std::move(memory)), device_(device), inode_(inode) {}

  SharedMemory memory_;
  dev_t device_;
  ino_t inode_;
};

}  // namespace rdmashim::broker
