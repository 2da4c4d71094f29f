#include "policy/identity.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace rdmashim::policy {
namespace {

constexpr auto kRelations = std::to_array<std::pair<const char*, std::string Identity::*>>({
    {kSelfPeers, &Identity::owner},
    {"job", &Identity::job},
    {"namespace", &Identity::space},
    {"account", &Identity::account},
    {"user", &Identity::user},
});

// One term of a label selector.
struct Requirement {
  [[nodiscard]] bool HoldsFor(const Identity& pod) const {
    const auto label = pod.labels.find(key);
    const bool found = label != pod.labels.end() &&
                       (values.empty() || std::ranges::count(values, label->second) != 0);
    return found != negated;
  }

  [[nodiscard]] std::string Text() const {
    if (values.empty()) return (negated ? "!" : "") + key;
    if (values.size() == 1) return absl::StrCat(key, negated ? "!=" : "=", values[0]);
    return absl::StrCat(key, negated ? " notin (" : " in (", absl::StrJoin(values, ","), ")");
  }

  std::string key{};
  bool negated = false;
  std::vector<std::string> values{};  // none if the label need only exist
};

bool TakeToken(absl::string_view& rest, absl::string_view token) {
  rest = absl::StripLeadingAsciiWhitespace(rest);
  return absl::ConsumePrefix(&rest, token);
}

std::string TakeLabelWord(absl::string_view& rest, absl::string_view punctuation) {
  rest = absl::StripLeadingAsciiWhitespace(rest);
  std::string word(rest.begin(), std::ranges::find_if_not(rest, [&](char letter) {
                     return absl::ascii_isalnum(letter) || absl::StrContains(punctuation, letter);
                   }));
  rest.remove_prefix(word.size());
  return word;
}

bool TakeRequirement(absl::string_view& rest, Requirement& term) {
  term.negated = TakeToken(rest, "!");
  term.key = TakeLabelWord(rest, "-_./");
  if (term.key.empty() || term.negated) return !term.key.empty();
  term.negated = TakeToken(rest, "!=");
  if (term.negated || TakeToken(rest, "==") || TakeToken(rest, "=")) {
    term.values = {TakeLabelWord(rest, "-_.")};
    return true;
  }
  term.negated = TakeToken(rest, "notin");
  if (!term.negated && !TakeToken(rest, "in")) return true;
  if (!TakeToken(rest, "(")) return false;
  do {
    term.values.push_back(TakeLabelWord(rest, "-_."));
  } while (TakeToken(rest, ","));
  return TakeToken(rest, ")");
}

// As kubectl's --selector takes it. An empty one selects every pod.
std::optional<std::vector<Requirement>> ParseSelector(absl::string_view rest) {
  std::vector<Requirement> terms;
  while (!absl::StripAsciiWhitespace(rest).empty()) {
    if ((!terms.empty() && !TakeToken(rest, ",")) || !TakeRequirement(rest, terms.emplace_back()))
      return std::nullopt;
  }
  return terms;
}

bool Selects(absl::string_view entry, const Identity& pod) {
  if (pod.space.empty() || !absl::ConsumePrefix(&entry, absl::StrCat(kPodPeers, pod.space, "/")))
    return false;
  const auto terms = ParseSelector(entry);
  return terms && std::ranges::all_of(*terms, [&](const auto& term) { return term.HoldsFor(pod); });
}

}  // namespace

bool NamesOwners(absl::string_view entry) {
  return absl::StartsWith(entry, kPodPeers) ||
         std::ranges::any_of(std::span(kRelations).subspan(1),
                             [&](const auto& relation) { return entry == relation.first; });
}

absl::StatusOr<std::string> NormalizePods(absl::string_view text) {
  constexpr size_t kLongest = 200;
  if (text.size() > kLongest) {
    return absl::InvalidArgumentError(
        absl::StrCat("at most ", kLongest, " bytes after \"pods:\"; select by fewer labels"));
  }
  const std::string space = absl::AsciiStrToLower(TakeLabelWord(text, "-"));
  const auto terms = !space.empty() && TakeToken(text, "/") ? ParseSelector(text) : std::nullopt;
  if (!terms) {
    return absl::InvalidArgumentError(
        "a namespace and a label selector, as in \"pods:storage/app=minio\", or \"pods:storage/\" "
        "for all its pods");
  }
  const auto add = [](std::string* out, const Requirement& term) { *out += term.Text(); };
  return absl::StrCat(kPodPeers, space, "/", absl::StrJoin(*terms, ",", add));
}

std::string NamespaceOf(absl::string_view entry) {
  entry = absl::StripPrefix(entry, kPodPeers);
  return std::string(entry.substr(0, entry.find('/')));
}

std::string NamesOf(const Identity& far, const Identity& own,
                    std::span<const std::string> entries) {
  std::string names;
  for (const auto& [name, field] : kRelations) {
    if (!(own.*field).empty() && own.*field == far.*field) absl::StrAppend(&names, name, "\n");
  }
  for (const std::string& entry : entries) {
    if (Selects(entry, far)) absl::StrAppend(&names, entry, "\n");
  }
  return names;
}

bool HasName(std::string_view names, std::string_view entry) {
  for (size_t end = 0; (end = names.find('\n')) != names.npos; names.remove_prefix(end + 1)) {
    if (names.substr(0, end) == entry) return true;
  }
  return false;
}

}  // namespace rdmashim::policy
