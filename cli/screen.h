// The terminal, for `top`. ncurses' macros stay behind this.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

struct screen;

namespace rdmashim::cli {

class Screen {
 public:
  enum Key : int8_t {
    kNone = -1,
    kUp = -2,
    kDown = -3,
    kPageUp = -4,
    kPageDown = -5,
    kResized = -6
  };

  // Null if $TERM names no terminal that can be drawn on.
  static std::unique_ptr<Screen> Open();
  explicit Screen(screen* terminal) : terminal_(terminal) {}
  Screen(const Screen&) = delete;
  Screen& operator=(const Screen&) = delete;
  ~Screen();

  [[nodiscard]] size_t Height() const;
  // What does not fit is cut off.
  void Put(size_t row, const std::string& text, bool highlighted = false) const;
  void Clear() const;
  void Show() const;
  // A letter or a Key. It does not wait.
  [[nodiscard]] int NextKey() const;

 private:
  screen* terminal_;
};

}  // namespace rdmashim::cli
