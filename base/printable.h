#pragma once

#include <algorithm>
#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"

namespace rdmashim {

// Text that a confined program chose, made safe to show on a terminal or in a comment.
inline std::string Printable(const std::string& text) {
  const auto is_plain = [](char letter) {
    return letter >= ' ' && letter <= '~' && letter != '\\';
  };
  if (std::ranges::all_of(text, is_plain)) return text;
  return absl::StrReplaceAll(absl::CEscape(text), {{"\\\"", "\""}, {"\\'", "'"}});
}

}  // namespace rdmashim
