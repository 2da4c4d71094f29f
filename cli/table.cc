#include "cli/table.h"

#include <algorithm>

namespace rdmashim::cli {

std::vector<std::string> AlignColumns(const std::vector<Row>& rows) {
  constexpr size_t kGap = 2;
  std::vector<size_t> widths(rows[0].size());
  for (size_t row = 1; row < rows.size(); ++row) {
    for (size_t i = 0; i < widths.size(); ++i) widths[i] = std::max(widths[i], rows[row][i].size());
  }
  std::vector<std::string> lines;
  lines.reserve(rows.size());
  for (const Row& row : rows) {
    std::string& line = lines.emplace_back();
    size_t start = 0;
    for (size_t i = 0; i < widths.size(); ++i) {
      if (widths[i] == 0 && rows.size() > 1) continue;
      if (!row[i].empty()) line.append(start - line.size(), ' ').append(row[i]);
      start += std::max(widths[i], rows[0][i].size()) + kGap;
    }
  }
  return lines;
}

}  // namespace rdmashim::cli
