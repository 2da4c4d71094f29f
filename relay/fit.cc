#include "relay/fit.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace rdmashim::relay {

void FitRows(std::vector<Row>& rows, size_t room) {
  constexpr size_t kOfNumbers = 64;
  const auto size_of = [](const Row& row) {
    return kOfNumbers + row.sandbox.size() + row.owner.size() + row.remedy.size() +
           row.cgroup.size() + row.answer.size();
  };
  const std::string remedy = absl::StrCat(
      "the ", room, " bytes that this node may send; select fewer nodes, or ask there");
  constexpr int kNoRoom = static_cast<int>(absl::StatusCode::kResourceExhausted);
  std::ranges::sort(rows, {},
                    [&](const auto& row) { return std::pair(!row.imposed, size_of(row)); });
  Row rest = {.sandbox = "others", .code = kNoRoom};
  size_t left_out = 0;
  std::vector<Row> kept;
  for (Row& row : rows) {
    if (size_of(row) > room) {
      row.code = kNoRoom;
      row.answer = "its answer does not fit in " + remedy;
    }
    if (size_of(row) > room) {
      ++left_out;
      rest.may_have_changed |= row.may_have_changed;
      continue;
    }
    room -= size_of(row);
    kept.push_back(std::move(row));
  }
  std::ranges::sort(kept, {}, [](const auto& row) { return std::pair(!row.imposed, row.sandbox); });
  rest.answer = absl::StrCat(left_out, " more do not fit in ", remedy);
  if (left_out != 0) kept.push_back(std::move(rest));
  rows = std::move(kept);
}

}  // namespace rdmashim::relay
