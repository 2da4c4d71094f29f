#pragma once

#include <algorithm>
#include <utility>
#include <vector>

namespace rdmashim::policy {

// A set of numbers or addresses, as sorted ranges that include both ends.
template <typename T>
class RangeSet {
 public:
  using Range = std::pair<T, T>;

  RangeSet() = default;
  explicit RangeSet(std::vector<Range> ranges) {
    std::ranges::sort(ranges);
    for (const Range& range : ranges) {
      if (ranges_.empty() || ranges_.back().second < range.first) {
        ranges_.push_back(range);
      } else {
        ranges_.back().second = std::max(ranges_.back().second, range.second);
      }
    }
  }

  [[nodiscard]] bool contains(const T& value) const {
    const auto found = std::ranges::lower_bound(ranges_, value, {}, &Range::second);
    return found != ranges_.end() && found->first <= value;
  }
  void Intersect(const RangeSet& other) {
    std::vector<Range> both;
    for (const Range& ours : ranges_) {
      auto theirs = std::ranges::lower_bound(other.ranges_, ours.first, {}, &Range::second);
      for (; theirs != other.ranges_.end() && theirs->first <= ours.second; ++theirs) {
        both.emplace_back(std::max(ours.first, theirs->first),
                          std::min(ours.second, theirs->second));
      }
    }
    ranges_ = std::move(both);
  }

  [[nodiscard]] const std::vector<Range>& ranges() const { return ranges_; }
  [[nodiscard]] bool empty() const { return ranges_.empty(); }

 private:
  std::vector<Range> ranges_;
};

}  // namespace rdmashim::policy
