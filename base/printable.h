#pragma once

#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"

namespace rdmashim {

// Text that a confined program chose, made safe to show on a terminal or in a comment.
inline std::string Printable(const std::string& text) {
  return absl::StrReplaceAll(absl::CEscape(text), {{"\\\"", "\""}, {"\\'", "'"}});
}

}  // namespace rdmashim
