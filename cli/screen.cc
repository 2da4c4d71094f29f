#include "cli/screen.h"

#include <algorithm>
#include <array>

#define NCURSES_NOMACROS
#include <curses.h>

namespace rdmashim::cli {

std::unique_ptr<Screen> Screen::Open() {
  SCREEN* const terminal = newterm(nullptr, stdout, stdin);
  if (terminal == nullptr) return nullptr;
  auto opened = std::make_unique<Screen>(terminal);
  if (tigetstr("cup") == nullptr) return nullptr;  // it cannot move its cursor
  cbreak();
  noecho();
  curs_set(0);
  keypad(stdscr, true);
  nodelay(stdscr, true);
  return opened;
}

Screen::~Screen() {
  endwin();
  delscreen(terminal_);
}

// NOLINTBEGIN(readability-convert-member-functions-to-static): each needs the open terminal

size_t Screen::Height() const { return static_cast<size_t>(LINES); }

void Screen::Put(size_t row, const std::string& text, bool highlighted) const {
  mvaddnstr(static_cast<int>(row), 0, text.c_str(), COLS);
  if (highlighted) mvchgat(static_cast<int>(row), 0, -1, A_REVERSE, 0, nullptr);
}

void Screen::Clear() const { erase(); }

void Screen::Show() const { refresh(); }

int Screen::NextKey() const {
  constexpr auto kKeys = std::to_array<std::pair<int, Key>>({{ERR, kNone},
                                                             {KEY_UP, kUp},
                                                             {KEY_DOWN, kDown},
                                                             {KEY_PPAGE, kPageUp},
                                                             {KEY_NPAGE, kPageDown},
                                                             {KEY_RESIZE, kResized}});
  const int key = getch();
  const auto* found = std::ranges::find(kKeys, key, &std::pair<int, Key>::first);
  return found == kKeys.end() ? key : found->second;
}

// NOLINTEND(readability-convert-member-functions-to-static)

}  // namespace rdmashim::cli
