// Text in columns.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"

namespace rdmashim::cli {

using Row = std::vector<std::string>;

// A line for each row, without its line feed. A column in which only the first row has anything is
// left out. The cells must be printable ASCII.
std::vector<std::string> AlignColumns(const std::vector<Row>& rows);

inline constexpr const char* kUnknown = "unknown";

template <typename T>
std::string FigureText(const std::optional<T>& figure) {
  return figure ? absl::StrCat(*figure) : kUnknown;
}

}  // namespace rdmashim::cli
