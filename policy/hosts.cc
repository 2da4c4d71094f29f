#include "policy/hosts.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/printable.h"
#include "policy/site_file.h"
#include "policy/values.h"

namespace rdmashim::policy {
namespace {

using Names = std::vector<std::string>;

constexpr size_t kMostHosts = 1 << 17;

bool IsHostLetter(char letter) {
  return absl::ascii_isalnum(letter) || absl::StrContains("-_.", letter);
}

// What is between the brackets, as in "01-16,20". Empty if it is malformed.
Names ExpandRanges(absl::string_view ranges) {
  Names numbers;
  for (const absl::string_view range : absl::StrSplit(ranges, ',')) {
    const Names ends = absl::StrSplit(range, absl::MaxSplits('-', 1));
    uint32_t first = 0;
    uint32_t last = 0;
    if (range.find_first_not_of("0123456789-") != absl::string_view::npos || ends[0].size() > 10 ||
        !absl::SimpleAtoi(ends[0], &first) || !absl::SimpleAtoi(ends.back(), &last) ||
        last < first || numbers.size() + (last - first) >= kMostHosts) {
      return {};
    }
    for (uint64_t number = first; number <= last; ++number) {
      numbers.push_back(absl::StrFormat("%0*d", ends[0].size(), number));
    }
  }
  return numbers;
}

// Takes one pattern, such as "r[1-2]n[1-4]", from the front. Empty if it is malformed.
Names TakePattern(absl::string_view& rest) {
  constexpr size_t kLongestName = 253;
  Names names = {""};
  while (!rest.empty() && rest[0] != ',') {
    const size_t close = rest[0] == '[' ? rest.find(']') : 0;
    if (close == absl::string_view::npos || (close == 0 && !IsHostLetter(rest[0]))) return {};
    const Names tails = close == 0 ? Names{{absl::ascii_tolower(rest[0])}}
                                   : ExpandRanges(rest.substr(1, close - 1));
    if (tails.empty() || names.size() * tails.size() > kMostHosts ||
        names[0].size() > kLongestName) {
      return {};
    }
    Names longer;
    for (const std::string& name : names) {
      for (const std::string& tail : tails) longer.push_back(name + tail);
    }
    names = std::move(longer);
    rest.remove_prefix(close + 1);
  }
  return names[0].empty() ? Names() : names;
}

template <typename T>
absl::Status AddRange(const absl::StatusOr<T>& range, std::vector<T>& ranges) {
  if (range.ok()) ranges.push_back(*range);
  return range.status();
}

}  // namespace

absl::StatusOr<Names> ExpandHostList(const std::string& list) {
  Names names;
  absl::string_view rest = absl::StripAsciiWhitespace(list);
  do {
    rest = absl::StripLeadingAsciiWhitespace(rest);
    const Names more = TakePattern(rest);
    if (more.empty() || names.size() + more.size() > kMostHosts) {
      return absl::InvalidArgumentError("nodes' names, as in \"host:login,gpu[01-16]\"");
    }
    names.insert(names.end(), more.begin(), more.end());
  } while (absl::ConsumePrefix(&rest, ","));
  return names;
}

absl::StatusOr<Hosts> Hosts::Parse(std::string_view text, const std::string& path) {
  if (text.find('\0') != std::string_view::npos) {
    return absl::InvalidArgumentError(path +
                                      ":1: the file is UTF-16, or no text; save it as UTF-8");
  }
  Hosts hosts;
  size_t number = 0;
  for (const absl::string_view line :
       absl::StrSplit(absl::StripPrefix({text.data(), text.size()}, "\ufeff"), '\n')) {
    const auto bad = [&, at = ++number](const std::string& word, absl::string_view expected) {
      return absl::InvalidArgumentError(absl::StrCat(
          path, ":", at, ": \"", Printable(word.substr(0, 60)), "\" should be ", expected));
    };
    // After a lone CR, a second node's addresses would go to the first.
    const absl::string_view plain = absl::StripAsciiWhitespace(line);
    if (absl::StrContains(plain, '\r'))
      return bad("\r", "a line feed; save it with Unix line ends");
    const Names words = absl::StrSplit(absl::AsciiStrToLower(plain.substr(0, plain.find('#'))),
                                       absl::ByAnyChar(" \t,"), absl::SkipEmpty());
    if (words.empty()) continue;
    if (!std::ranges::all_of(words[0], IsHostLetter) || ParsePrefix(words[0]).ok()) {
      return bad(words[0], "one node's name, which comes before its addresses");
    }
    Node& node = hosts.nodes_[words[0]];
    for (const std::string& word : std::span(words).subspan(1)) {
      const absl::Status status = word.starts_with("lid:")
                                      ? AddRange(ParseLids(word.substr(4)), node.lids)
                                      : AddRange(ParsePrefix(word), node.addresses);
      if (!status.ok()) return bad(word, "an address or lid:N, as `rdmashim addresses` prints");
    }
    for (const auto& [first, last] : node.addresses) {
      if (first == last) hosts.by_address_.try_emplace(first, words[0]);
    }
  }
  return hosts;
}

absl::StatusOr<Hosts> Hosts::Read() {
  constexpr size_t kMostBytes = size_t{64} << 20;
  const absl::StatusOr<UniqueFd> whole = ExcludeWriters(kHostsPath);
  if (!whole.ok()) return whole.status();
  const absl::StatusOr<std::string> text = ReadWholeFile(kHostsPath, kMostBytes);
  if (text.ok() && text->size() < kMostBytes) return Parse(*text, kHostsPath);
  return absl::NotFoundError(
      absl::StrCat(text.ok() ? absl::StrCat(kHostsPath, " is too large") : text.status().message(),
                   "; gather the line of `rdmashim addresses` from each node in it"));
}

absl::Status Hosts::AddTo(Value& peers, const std::string& list) const {
  const absl::StatusOr<Names> names = ExpandHostList(list);
  if (!names.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("\"", Printable(list), "\" is not ", names.status().message()));
  }
  Node all = {peers.addresses.ranges(), peers.numbers.ranges()};
  for (const std::string& name : *names) {
    const auto found = nodes_.find(name);
    if (found == nodes_.end()) {
      return absl::NotFoundError(absl::StrCat(kHostsPath, " has no line for ", name,
                                              "; add what `rdmashim addresses` prints there"));
    }
    std::ranges::copy(found->second.addresses, std::back_inserter(all.addresses));
    std::ranges::copy(found->second.lids, std::back_inserter(all.lids));
  }
  peers.addresses = RangeSet(std::move(all.addresses));
  peers.numbers = RangeSet(std::move(all.lids));
  return absl::OkStatus();
}

std::string Hosts::NameOf(const std::string& peer) const {
  const auto find = [&](auto Node::*list, const auto& wanted) -> std::string {
    if (!wanted.ok()) return "";
    for (const auto& [name, node] : nodes_) {
      for (const auto& [first, last] : node.*list) {
        if (first <= wanted->first && wanted->first <= last) return name;
      }
    }
    return "";
  };
  if (peer.starts_with("lid:")) return find(&Node::lids, ParseLids(peer.substr(4)));
  const auto address = ParsePrefix(peer);
  const auto known = address.ok() ? by_address_.find(address->first) : by_address_.end();
  return known != by_address_.end() ? known->second : find(&Node::addresses, address);
}

absl::Status ResolvePeers(Policy& policy, const std::optional<std::string>& job_nodes) {
  Value& peers = policy[Key::kPeers];
  Names lists;
  for (const std::string& entry : peers.entries) {
    if (entry == kJobPeers && job_nodes) lists.push_back(*job_nodes);
    if (entry.starts_with(kHostPeers)) lists.push_back(entry.substr(kHostPeers.size()));
  }
  if (lists.empty()) return absl::OkStatus();
  const absl::StatusOr<Hosts> hosts = Hosts::Read();
  absl::Status status = hosts.status();
  for (const std::string& list : lists) {
    if (status.ok()) status = hosts->AddTo(peers, list);
  }
  return status;
}

}  // namespace rdmashim::policy
