#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "base/unique_fd.h"

namespace rdmashim {

// A memfd that the broker has mapped for writing. Its size is sealed, so that the program cannot
// make the broker fault.
class SharedMemory {
 public:
  enum class Writers : bool { kAnyone, kBrokerAlone };

  static absl::StatusOr<SharedMemory> Create(const char* name, size_t size, Writers writers);

  [[nodiscard]] int fd() const { return fd_.get(); }
  [[nodiscard]] std::span<std::byte> bytes() const {
    return {mapping_.get(), mapping_.get_deleter().size};
  }

 private:
  struct Unmap {
    size_t size;
    void operator()(std::byte* address) const;
  };

  SharedMemory(UniqueFd fd, void* address, size_t size)
      : fd_(std::move(fd)), mapping_(static_cast<std::byte*>(address), Unmap{size}) {}

  UniqueFd fd_;
  std::unique_ptr<std::byte, Unmap> mapping_;
};

}  // namespace rdmashim
