#include "policy/path_settings.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "policy/types.h"

namespace rdmashim::policy {
namespace {

// Each map, and the rule that judges its results.
constexpr auto kJudgedBy = std::to_array<std::pair<Key, Key>>(
    {{Key::kSetTrafficClass, Key::kTrafficClasses}, {Key::kSetServiceLevel, Key::kServiceLevels}});

// Those that the file names, as against the values that it leaves alone.
std::set<uint8_t> ResultsOf(const Value& map) {
  std::set<uint8_t> results;
  for (size_t asked = 0; asked < map.map.size(); ++asked) {
    if (map.map[asked] != asked || map.numbers.contains(asked)) results.insert(map.map[asked]);
  }
  return results;
}

}  // namespace

bool SetsPaths(const Policy& policy) {
  return std::ranges::any_of(kPathSettings, [&](Key key) { return policy.Restricts(key); });
}

uint8_t Mapped(const Value& map, uint8_t asked) {
  if (map.map.empty()) return asked;
  // The NIC takes only a service level's low bits, and the kernel does not check the others.
  return map.map[asked % map.map.size()];
}

uint8_t MappedWithoutEcn(const Value& map, uint8_t asked) {
  for (unsigned whole = asked; whole <= (asked | 3U); ++whole) {
    if (map.numbers.contains(whole)) return map.map[whole];
  }
  return Mapped(map, asked);
}

bool Gives(const Value& map, uint8_t value) {
  return map.map.empty() || std::ranges::find(map.map, value) != map.map.end();
}

const Value* MapBefore(const Policy& policy, const Need& need) {
  for (const auto& [map, rule] : kJudgedBy) {
    if (rule == need.key && policy.Restricts(map)) return &policy[map];
  }
  return nullptr;
}

bool KeepsHostIndexes(const Layers& layers, const verbs::Vendor& vendor) {
  return (vendor.library_writes != verbs::LibraryWrites::kNothing &&
          !layers.Refuses({.key = Key::kQpTypes, .value = kUd | kDriverType})) ||
         (vendor.driver == RDMA_DRIVER_MLX5 &&
          !layers.Refuses({.key = Key::kDevx, .value = kDevxUnvetted}));
}

std::vector<std::string> NotesOnPathSettings(const Layers& layers) {
  std::vector<std::string> notes;
  for (const Key key : kPathSettings) {
    const Value& own = layers.job().policy[key];
    const Value& effective = layers.enforced()[key];
    if (own.set_in_file && own.entries != layers.settings()[key].entries)
      notes.push_back(NameOf(key) + " is not as the policy sets it, as a site's file overrules it");
    if (layers.combined()[key].entries != effective.entries) {
      notes.push_back(absl::StrCat("the topmost file that has ", NameOf(key),
                                   " does not enforce, so what it would change is only logged"));
    }
  }
  for (const auto& [map, rule] : kJudgedBy) {
    for (const uint8_t result : ResultsOf(layers.enforced()[map])) {
      if (!layers.Refuses({.key = rule, .value = result})) continue;
      notes.push_back(absl::StrCat(NameOf(map), " gives ", result, ", which ", NameOf(rule),
                                   " refuses, so such a connect fails; change one of them"));
    }
  }
  return notes;
}

}  // namespace rdmashim::policy
