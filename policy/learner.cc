#include "policy/learner.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "policy/identity.h"
#include "policy/types.h"

namespace rdmashim::policy {
namespace {

// A device's name may hold anything that TOML or a glob would read specially.
std::string Quote(const std::string& value) {
  return "\"" +
         absl::StrReplaceAll(value, {{"\\", R"(\\\\)"},
                                     {"\"", "\\\""},
                                     {"*", R"(\\*)"},
                                     {"?", R"(\\?)"},
                                     {"[", R"(\\[)"}}) +
         "\"";
}

std::string EntryFor(Need need) {
  // Any one of several words would do, and the first is the commonest.
  if (RowOf(need.key).syntax.type == Type::kWords) need.value &= -need.value;
  if (need.job) return std::string(kJobPeers);
  if (need.self) return kSelfPeers;
  // Of the owner's names, the one that the fewest others have.
  if (const size_t pods = need.names.find(kPodPeers); pods != need.names.npos)
    return std::string(need.names.substr(pods, need.names.find('\n', pods) - pods));
  for (const char* name : {"user", "account", "namespace"}) {
    if (HasName(need.names, name)) return name;
  }
  return ValueOf(need);
}

uint64_t WithHeadroom(uint64_t level, uint32_t percent) {
  const unsigned __int128 raised =
      (static_cast<unsigned __int128>(level) * (100 + percent) + 99) / 100;
  return static_cast<uint64_t>(std::min<unsigned __int128>(raised, INT64_MAX));
}

}  // namespace

void Learner::Add(const Need& need) {
  Seen& seen = seen_[static_cast<size_t>(need.key)];
  const KeyRow& row = RowOf(need.key);
  if (row.learn == Learn::kPeak && !need.probe) seen.peak = std::max(seen.peak, need.value);
  if (row.learn == Learn::kPeak || row.learn == Learn::kNothing) return;
  // A mere look must not cost the path rules their hold.
  if (need.probe && need.key == Key::kQpTypes && (need.value & kUnconnectedTypes) != 0) return;
  std::set<std::string>& entries =
      need.probe && row.learn != Learn::kIfPresent ? seen.probed : seen.used;
  if (entries.size() < kMostEntries) entries.insert(EntryFor(need));
  if (need.self && need.address && !need.job && !need.probe && own_peers_.size() < kMostEntries)
    own_peers_.insert(ValueOf(need));
}

std::string Learner::ValueText(const KeyRow& row, const KeySet& omitted, uint32_t headroom) const {
  const Seen& seen = seen_[static_cast<size_t>(row.key)];
  const auto literal = [&](const std::string& value) {
    return TypeOf(row.key).quoted ? Quote(value) : value;
  };
  if (row.syntax.type == Type::kLevel) return LiteralOf({.key = row.key, .value = seen.peak});
  if (row.learn == Learn::kPeak)
    return literal(ValueOf({.key = row.key, .value = WithHeadroom(seen.peak, headroom)}));
  std::set<std::string> values =
      row.learn == Learn::kUsedOrProbed && seen.used.empty() ? seen.probed : seen.used;
  // "self" does not have an address that `sources` leaves out.
  if (constexpr auto kSources = static_cast<size_t>(Key::kSources);
      row.key == Key::kPeers && !omitted[kSources])
    std::ranges::set_difference(own_peers_, seen_[kSources].used,
                                std::inserter(values, values.end()));
  if (row.syntax.type == Type::kSwitch) return values.empty() ? "false" : "true";
  constexpr size_t kMostOnOneLine = 4;
  const bool tall = values.size() > kMostOnOneLine;
  const auto add = [&](std::string* out, const std::string& value) { *out += literal(value); };
  return absl::StrCat(tall ? "[\n  " : "[", absl::StrJoin(values, tall ? ",\n  " : ", ", add),
                      tall ? ",\n]" : "]");
}

std::string Learner::Write(const KeySet& omitted, uint32_t headroom) const {
  const auto comment = [](std::string_view text) {
    return text.empty() ? "" : "# " + std::string(text) + "\n";
  };
  std::array rows = kKeys;
  std::ranges::sort(rows, {},
                    [](const KeyRow& row) { return std::pair(row.syntax.type, row.key); });
  std::string text = absl::StrCat("version = ", *RowOf(Key::kVersion).default_value, "\n");
  for (const Table& table : kTables) {
    std::string lines;
    for (const KeyRow& row : rows) {
      if (row.table() != table.name || row.learn == Learn::kNothing ||
          omitted[static_cast<size_t>(row.key)])
        continue;
      if (row.learn == Learn::kIfPresent && seen_[static_cast<size_t>(row.key)].used.empty())
        continue;
      absl::StrAppend(&lines, comment(row.text), std::string(row.short_name()), " = ",
                      ValueText(row, omitted, headroom), "\n");
    }
    if (lines.empty()) continue;
    absl::StrAppend(&text, "\n", comment(table.comment), "[", std::string(table.name), "]\n",
                    lines);
  }
  return text;
}

}  // namespace rdmashim::policy
