#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

namespace rdmashim {

// Owns an fd. Closes it by system call, so that the shim can use it without meeting its own close.
class UniqueFd {
 public:
  UniqueFd() = default;
  // A negative value, such as a failed call's result, owns nothing.
  explicit UniqueFd(long fd) : fd_(fd < 0 ? -1 : static_cast<int>(fd)) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(other.release()) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    const UniqueFd old(std::exchange(fd_, other.release()));
    return *this;
  }
  ~UniqueFd() {
    if (fd_ < 0) return;
    const int saved = errno;
    syscall(SYS_close, fd_);
    errno = saved;
  }

  explicit operator bool() const { return fd_ >= 0; }
  [[nodiscard]] int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

}  // namespace rdmashim
