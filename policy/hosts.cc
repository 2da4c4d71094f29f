#include "policy/hosts.h"

#include <malloc.h>

#include <algorithm>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/printable.h"
#include "base/site_file.h"
#include "base/status_macros.h"
#include "policy/values.h"

namespace rdmashim::policy {
namespace {

bool IsHostLetter(char letter) {
  return absl::ascii_isalnum(letter) || letter == '-' || letter == '_' || letter == '.';
}

// "01-16" between brackets.
struct NumberRun {
  uint32_t first;
  uint32_t last;
  size_t width;
};

// "gpu[01-16,20]". Only the last part of a pattern may have no brackets.
struct PatternPart {
  std::string text;
  std::vector<NumberRun> runs{};
};

using HostPattern = std::vector<PatternPart>;

// Takes one pattern, such as "r[1-2]n[1-4]", from the front, and returns the number of its names:
// 0 if it is malformed, and never more than kMostHosts + 1.
uint64_t TakePattern(absl::string_view& rest, HostPattern& pattern) {
  constexpr size_t kLongestName = 253;
  uint64_t count = 1;
  size_t length = 0;
  while (!rest.empty() && rest[0] != ',' && length <= kLongestName) {
    PatternPart& part = pattern.emplace_back(
        PatternPart{{rest.begin(), std::ranges::find_if_not(rest, IsHostLetter)}});
    absl::AsciiStrToLower(&part.text);
    rest.remove_prefix(part.text.size());
    length += part.text.size();
    if (rest.empty() || rest[0] == ',') break;
    const size_t close = rest.find(']');
    if (rest[0] != '[' || close == rest.npos) return 0;
    uint64_t numbers = 0;
    size_t widest = 0;
    for (const absl::string_view range : absl::StrSplit(rest.substr(1, close - 1), ',')) {
      const absl::string_view first = range.substr(0, range.find('-'));
      const absl::string_view last = first == range ? first : range.substr(first.size() + 1);
      NumberRun& run = part.runs.emplace_back(NumberRun{0, 0, first.size()});
      if (range.find_first_not_of("0123456789-") != range.npos || run.width > 10 ||
          !absl::SimpleAtoi(first, &run.first) || !absl::SimpleAtoi(last, &run.last) ||
          run.last < run.first) {
        return 0;
      }
      numbers = std::min<uint64_t>(numbers + (run.last - run.first) + 1, kMostHosts + 1);
      widest = std::max({widest, first.size(), last.size()});
    }
    count = std::min<uint64_t>(count * numbers, kMostHosts + 1);
    length += widest;
    rest.remove_prefix(close + 1);
  }
  return length == 0 || length > kLongestName ? 0 : count;
}

absl::StatusOr<std::vector<HostPattern>> ParseHostList(absl::string_view list, size_t& total) {
  std::vector<HostPattern> patterns;
  list = absl::StripAsciiWhitespace(list);
  do {
    list = absl::StripLeadingAsciiWhitespace(list);
    const uint64_t count = TakePattern(list, patterns.emplace_back());
    if (count == 0)
      return absl::InvalidArgumentError("nodes' names, as in \"host:login,gpu[01-16]\"");
    total += count;
    if (total > kMostHosts) {
      return absl::InvalidArgumentError(absl::StrCat(
          "at most ", kMostHosts,
          " nodes' names in all; name each node once, or give a prefix such as \"10.20.0.0/16\""));
    }
  } while (absl::ConsumePrefix(&list, ","));
  return patterns;
}

// Adds each name that consists of `name` and a choice from each of the parts.
// NOLINTNEXTLINE(misc-no-recursion): no deeper than a name is long
void ExpandParts(std::span<const PatternPart> parts, std::string& name,
                 std::vector<std::string>& names) {
  if (parts.empty()) return names.push_back(name);
  const size_t size = name.append(parts[0].text).size();
  if (parts[0].runs.empty()) return names.push_back(name);
  for (const NumberRun& run : parts[0].runs) {
    for (uint64_t number = run.first; number <= run.last; ++number) {
      name.resize(size);
      absl::StrAppendFormat(&name, "%0*d", run.width, number);
      ExpandParts(parts.subspan(1), name, names);
    }
  }
}

template <typename T>
bool AddRange(const absl::StatusOr<T>& range, std::vector<T>& ranges) {
  if (range.ok()) ranges.push_back(*range);
  return range.ok();
}

absl::Status BadWord(absl::string_view word, absl::string_view expected) {
  return absl::InvalidArgumentError(absl::StrCat(
      "\"", Printable(absl::AsciiStrToLower(word.substr(0, 60))), "\" should be ", expected));
}

// An error in a line begins with `path` and the line's number.
absl::Status ForEachHost(const std::string& path, absl::FunctionRef<void(const HostLine&)> visit) {
  constexpr size_t kMostBytes = size_t{64} << 20;
  HostLine line;
  size_t number = 0;
  absl::Status parsed;
  absl::Status status = ForEachSiteLine(path, kMostBytes, [&](absl::string_view text) {
    parsed = line.Parse(++number == 1 ? absl::StripPrefix(text, "\ufeff") : text);
    if (parsed.ok() && !line.name.empty()) visit(line);
    return parsed;
  });
  if (!parsed.ok())
    return absl::InvalidArgumentError(absl::StrCat(path, ":", number, ": ", parsed.message()));
  if (status.ok() || absl::IsUnavailable(status)) return status;
  return absl::NotFoundError(absl::StrCat(
      status.message(), "; gather the line of `rdmashim addresses` from each node in it"));
}

// Among entries that begin together, the narrowest of the earliest line comes last, where
// FindEntry looks first.
template <typename Entry>
void SortEntries(std::vector<Entry>& entries) {
  std::ranges::sort(entries, [](const Entry& left, const Entry& right) {
    return std::tie(left.first, right.last, right.name) <
           std::tie(right.first, left.last, left.name);
  });
  uint32_t furthest = 0;
  for (uint32_t i = 0; i < entries.size(); ++i) {
    if (entries[i].last >= entries[furthest].last) furthest = i;
    entries[i].furthest = furthest;
  }
}

template <typename Entry, typename T>
const Entry* FindEntry(const std::vector<Entry>& entries, const T& wanted) {
  const auto after = std::ranges::upper_bound(entries, wanted, {}, &Entry::first);
  if (after == entries.begin()) return nullptr;
  const Entry& entry = after[-1].last >= wanted ? after[-1] : entries[after[-1].furthest];
  return entry.last >= wanted ? &entry : nullptr;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ExpandHostList(const std::string& list) {
  size_t total = 0;
  ASSIGN_OR_RETURN(const std::vector<HostPattern> patterns, ParseHostList(list, total));
  std::vector<std::string> names;
  names.reserve(total);
  for (const HostPattern& pattern : patterns) {
    std::string name;
    ExpandParts(pattern, name, names);
  }
  return names;
}

absl::Status CountHostList(const std::string& list, size_t& total) {
  return ParseHostList(list, total).status();
}

absl::Status HostLine::Parse(absl::string_view text) {
  name.clear();
  addresses.clear();
  lids.clear();
  if (absl::StrContains(text, '\0'))
    return absl::InvalidArgumentError("the file is UTF-16, or no text; save it as UTF-8");
  text = absl::StripAsciiWhitespace(text);
  // After a lone CR, a second node's addresses would go to the first.
  if (absl::StrContains(text, '\r'))
    return BadWord("\r", "a line feed; save it with Unix line ends");
  for (const absl::string_view word :
       absl::StrSplit(text.substr(0, text.find('#')), absl::ByAnyChar(" \t,"), absl::SkipEmpty())) {
    if (name.empty()) {
      if (!std::ranges::all_of(word, IsHostLetter) ||
          (absl::ascii_isdigit(word[0]) && ParsePrefix(word).ok())) {
        return BadWord(word, "one node's name, which comes before its addresses");
      }
      absl::AsciiStrToLower(&name.assign(word.data(), word.size()));
    } else if (absl::StartsWithIgnoreCase(word, "lid:") ? !AddRange(ParseLids(word.substr(4)), lids)
                                                        : !AddRange(ParsePrefix(word), addresses)) {
      return BadWord(word, "an address or lid:N, as `rdmashim addresses` prints");
    }
  }
  return absl::OkStatus();
}

absl::Status AddNamedPeers(Value& peers, const std::optional<std::string>& job_nodes,
                           const std::string& path) {
  std::vector<std::string> lists;
  if (job_nodes && std::ranges::count(peers.entries, kJobPeers) != 0) lists.push_back(*job_nodes);
  for (const std::string& entry : peers.entries) {
    if (entry.starts_with(kHostPeers)) lists.push_back(entry.substr(kHostPeers.size()));
  }
  if (lists.empty()) return absl::OkStatus();
  std::vector<std::string> names;
  for (const std::string& list : lists) {
    absl::StatusOr<std::vector<std::string>> more = ExpandHostList(list);
    if (!more.ok()) return BadWord(list, more.status().message());
    std::ranges::move(*more, std::back_inserter(names));
  }
  absl::flat_hash_map<absl::string_view, bool> has_line(names.size());
  for (const std::string& name : names) has_line.emplace(name, false);

  auto addresses = peers.addresses.ranges();
  auto lids = peers.numbers.ranges();
  RETURN_IF_ERROR(ForEachHost(path, [&](const HostLine& line) {
    const auto wanted = has_line.find(line.name);
    if (wanted == has_line.end()) return;
    wanted->second = true;
    std::ranges::copy(line.addresses, std::back_inserter(addresses));
    std::ranges::copy(line.lids, std::back_inserter(lids));
  }));
  for (const std::string& name : names) {
    if (has_line[name]) continue;
    return absl::NotFoundError(absl::StrCat(path, " has no line for ", name,
                                            "; add what `rdmashim addresses` prints there"));
  }
  peers.addresses = RangeSet(std::move(addresses));
  peers.numbers = RangeSet(std::move(lids));
  return absl::OkStatus();
}

absl::Status ResolvePeers(Policy& policy, const std::optional<std::string>& job_nodes) {
  Value& peers = policy[Key::kPeers];
  absl::Status status = AddNamedPeers(peers, job_nodes, kHostsPath);
  // The expanded names and the parsed TOML are freed by now, but would stay in a broker's RSS.
  if (!peers.entries.empty()) malloc_trim(0);
  return status;
}

absl::StatusOr<HostNames> HostNames::Read(const std::string& path) {
  HostNames index;
  RETURN_IF_ERROR(ForEachHost(path, [&](const HostLine& line) {
    const auto name = static_cast<uint32_t>(index.names_.size());
    index.names_.push_back(line.name);
    for (const auto& [first, last] : line.addresses)
      index.addresses_.push_back({first, last, name});
    for (const auto& [first, last] : line.lids) index.lids_.push_back({first, last, name});
  }));
  SortEntries(index.addresses_);
  SortEntries(index.lids_);
  return index;
}

std::string HostNames::NameOf(const std::string& peer) const {
  const auto find = [&](const auto& entries, const auto& range) {
    const auto* entry = range.ok() ? FindEntry(entries, range->first) : nullptr;
    return entry == nullptr ? "" : names_[entry->name];
  };
  return peer.starts_with("lid:") ? find(lids_, ParseLids(peer.substr(4)))
                                  : find(addresses_, ParsePrefix(peer));
}

}  // namespace rdmashim::policy
