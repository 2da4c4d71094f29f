// A line of text in a fixed buffer, for code that must not allocate.
#pragma once

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <string_view>

namespace rdmashim {

// What does not fit is cut off.
class Text {
 public:
  [[gnu::format(printf, 2, 3)]] Text& Add(const char* format, ...) {
    va_list args;
    va_start(args, format);
    const int wanted = vsnprintf(&buffer_[size_], buffer_.size() - size_, format, args);
    va_end(args);
    if (wanted > 0) size_ = std::min(size_ + static_cast<size_t>(wanted), buffer_.size() - 1);
    return *this;
  }

  [[nodiscard]] std::string_view view() const { return {buffer_.data(), size_}; }
  [[nodiscard]] const char* c_str() const { return size_ == 0 ? "" : buffer_.data(); }

 private:
  std::array<char, 1000> buffer_;
  size_t size_ = 0;
};

// Not strerror, which may load a message catalogue.
inline const char* ErrnoText() {
  static constinit std::array<char, 64> buffer{};
  return strerror_r(errno, buffer.data(), buffer.size());
}

}  // namespace rdmashim
