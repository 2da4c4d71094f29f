#include "cli/table.h"

#include <algorithm>
#include <cstring>

namespace rdmashim::cli {

void Table::Add(Row row) {
  const bool is_heading = sizes_.empty();
  auto width = widths_.begin();
  for (const absl::AlphaNum& cell : row) {
    cells_.append(cell.data(), cell.size());
    sizes_.push_back(cell.size());
    if (!is_heading) *width = std::max(*width, cell.size());
    ++width;
  }
}

std::string Table::Text() const {
  constexpr size_t kGap = 2;
  const size_t columns = widths_.size();
  const size_t rows = sizes_.size() / columns;
  std::vector<size_t> starts = {0};
  for (size_t i = 0; i < columns; ++i) {
    const bool shown = widths_[i] != 0 || (rows == 1 && sizes_[i] != 0);
    starts.push_back(starts[i] + (shown ? std::max(widths_[i], sizes_[i]) + kGap : 0));
  }
  std::string text(rows * (starts.back() + 1), ' ');
  size_t line = 0;
  const char* cell = cells_.data();
  for (auto size = sizes_.begin(); size != sizes_.end();) {
    size_t end = line;
    for (size_t i = 0; i < columns; ++i, cell += *size++) {
      if (*size == 0 || starts[i] == starts[i + 1]) continue;
      std::memcpy(&text[line + starts[i]], cell, *size);
      end = line + starts[i] + *size;
    }
    text[end] = '\n';
    line = end + 1;
  }
  text.resize(line);
  return text;
}

}  // namespace rdmashim::cli
