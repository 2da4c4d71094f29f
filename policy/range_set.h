#pragma once

#include <algorithm>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

namespace rdmashim::policy {

// A set of numbers or addresses, as sorted ranges that include both ends. Copies share the ranges,
// as a sandbox holds several copies of each policy.
template <typename T>
class RangeSet {
 public:
  using Range = std::pair<T, T>;

  RangeSet() = default;
  explicit RangeSet(std::vector<Range> unsorted) {
    std::ranges::sort(unsorted);
    std::vector<Range> merged;
    for (const Range& range : unsorted) {
      if (merged.empty() || HasGap(merged.back().second, range.first)) {
        merged.push_back(range);
      } else {
        merged.back().second = std::max(merged.back().second, range.second);
      }
    }
    ranges_ = std::make_shared<std::vector<Range>>(merged);  // a copy has no spare capacity
  }

  [[nodiscard]] bool contains(const T& value) const {
    const auto found = std::ranges::lower_bound(ranges(), value, {}, &Range::second);
    return found != ranges().end() && found->first <= value;
  }
  void Intersect(const RangeSet& other) {
    std::vector<Range> both;
    for (const Range& ours : ranges()) {
      auto theirs = std::ranges::lower_bound(other.ranges(), ours.first, {}, &Range::second);
      for (; theirs != other.ranges().end() && theirs->first <= ours.second; ++theirs) {
        both.emplace_back(std::max(ours.first, theirs->first),
                          std::min(ours.second, theirs->second));
      }
    }
    ranges_ = std::make_shared<std::vector<Range>>(std::move(both));
  }

  [[nodiscard]] const std::vector<Range>& ranges() const { return ranges_ ? *ranges_ : kNone; }
  [[nodiscard]] bool empty() const { return ranges().empty(); }

 private:
  // Whether a value lies above `last` and below `next`. A site's nodes mostly have consecutive
  // addresses, which so take one range.
  static bool HasGap(T last, const T& next) {
    if (next <= last) return false;
    if constexpr (std::is_integral_v<T>) {
      ++last;
    } else {
      for (auto byte = last.rbegin(); ++*byte == 0;) ++byte;
    }
    return last != next;
  }

  static inline const std::vector<Range> kNone{};

  std::shared_ptr<const std::vector<Range>> ranges_;
};

}  // namespace rdmashim::policy
