#include "base/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/limits.h"

namespace rdmashim {

namespace {

absl::Status NoRoomFor(size_t size) {
  return absl::ResourceExhaustedError(absl::StrCat("cannot make ", (size + 1023) / 1024,
                                                   " KiB of shared memory: ", strerror(errno),
                                                   LimitRemedy(errno)));
}

}  // namespace

absl::StatusOr<SharedMemory> SharedMemory::Create(const char* name, size_t size, Writers writers) {
  UniqueFd fd(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd || ftruncate(fd.get(), static_cast<off_t>(size)) != 0) {
    return NoRoomFor(size);
  }
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd.get(), 0);
  if (address == MAP_FAILED) return NoRoomFor(size);
  SharedMemory memory(std::move(fd), address, size);

  // F_SEAL_FUTURE_WRITE spares the mapping above, and forbids every other way to write.
  const int seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL |
                    (writers == Writers::kBrokerAlone ? F_SEAL_FUTURE_WRITE : 0);
  if (fcntl(memory.fd(), F_ADD_SEALS, seals) != 0) {
    return absl::ErrnoToStatus(errno, "cannot seal shared memory");
  }
  return memory;
}

void SharedMemory::Unmap::operator()(std::byte* address) const { munmap(address, size); }

}  // namespace rdmashim
