// The broker's side of one process's sealed window.
#pragma once

#include <sys/types.h>

#include <span>

#include "absl/status/statusor.h"
#include "base/shared_memory.h"

namespace rdmashim::broker {

class Window {
 public:
  static absl::StatusOr<Window> Create(pid_t process);

  [[nodiscard]] int fd() const { return memory_.fd(); }

  // A slot's sealed part, writable.
  [[nodiscard]] std::span<std::byte> Sealed(size_t slot) const;

  // Checks that the thread's address space shows that part, shared, at its fixed address. The
  // filter then keeps it there. But an exec, which the broker does not see, gives the same thread
  // another address space, so the answer may be remembered only with a Witness.
  // kUnavailable if the broker may not read the thread's maps.
  [[nodiscard]] absl::Status CheckMapped(pid_t thread, size_t slot) const;

  // CheckMapped for a process that has changed its user or is not dumpable, and so has opened
  // `maps` itself. Such a file stays with the address space that it was opened on, even after an
  // exec. But an exec ends every thread id of a process but the first, and the file of a thread
  // that has gone cannot be read. So the file must be that of another thread than the first; see
  // IsMapsOfAThread.
  [[nodiscard]] absl::Status CheckMappedIn(int maps, size_t slot) const;
  static bool IsMapsOfAThread(int maps, pid_t process);

 private:
  Window(SharedMemory memory, dev_t device, ino_t inode, pid_t process);

  SharedMemory memory_;
  dev_t device_;
  ino_t inode_;
  pid_t process_;
  UniqueFd folder_;  // the process's in /proc, to shorten the way to its first thread's maps
};

}  // namespace rdmashim::broker
