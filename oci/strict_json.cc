#include "oci/strict_json.h"

#include <algorithm>
#include <array>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/printable.h"

namespace rdmashim::oci {
namespace {

using nlohmann::json;

// Every key that the wrapper reads or writes. A test compares this list with the source.
// clang-format off
constexpr auto kKeysInUse = std::to_array<const char*>({
    "access", "allow", "annotations", "args", "capabilities", "createRuntime", "destination",
    "devices", "env", "fileMode", "gid", "hooks", "linux", "listenerPath", "major", "maskedPaths",
    "minor", "mountLabel", "mounts", "namespaces", "options", "path", "poststop", "prestart",
    "process", "readonlyPaths", "resources", "root", "seccomp", "source", "terminal", "type",
    "uid"});
// clang-format on

// Under these, the keys are names that a user chose, and Go compares them exactly.
constexpr auto kMaps = std::to_array<std::string_view>(
    {"annotations", "sysctl", "unified", "rdma", "netDevices", "timeOffsets"});

// As Go's encoding/json folds case: the long s and the Kelvin sign are letters too.
std::string Folded(const std::string& key) {
  return absl::AsciiStrToLower(absl::StrReplaceAll(key, {{"\u017f", "s"}, {"\u212a", "k"}}));
}

class Checker {
 public:
  bool operator()(int depth, json::parse_event_t event, const json& value) {
    // Copying and printing a value recurse, though parsing does not.
    constexpr int kDeepest = 100;
    if (depth > kDeepest) Fail("it is no OCI spec");
    if (!fault.empty()) return false;
    if (event == json::parse_event_t::object_start) {
      const bool is_map = !open_.empty() && !open_.back().is_map &&
                          std::ranges::count(kMaps, open_.back().last_key) != 0;
      open_.push_back({is_map});
    } else if (event == json::parse_event_t::object_end) {
      open_.pop_back();
    } else if (value.is_string()) {
      const auto& text = value.get_ref<const std::string&>();
      if (absl::StrContains(text, '\0')) Fail("a string has a NUL in it; remove that");
      if (event == json::parse_event_t::key) CheckKey(text);
    }
    return true;
  }

  std::string fault;

 private:
  struct Object {
    bool is_map;
    std::set<std::string> keys{};
    std::string last_key{};
  };

  void Fail(const std::string& why) {
    if (fault.empty()) fault = why;
  }

  void CheckKey(const std::string& key) {
    Object& object = open_.back();
    object.last_key = key;
    const std::string folded = object.is_map ? key : Folded(key);
    const std::string shown = "the key \"" + Printable(key.substr(0, 100)) + "\"";
    if (!object.keys.insert(folded).second) Fail(shown + " is repeated; give it once");
    for (const char* known : kKeysInUse) {
      if (object.is_map || key == known || !absl::EqualsIgnoreCase(folded, known)) continue;
      Fail(absl::StrCat("runtimes differ over ", shown, "; write \"", known, "\""));
    }
  }

  std::vector<Object> open_;
};

}  // namespace

absl::StatusOr<json> ParseStrictly(const std::string& text) {
  Checker checker;
  json parsed = json::parse(text, std::ref(checker));
  if (!checker.fault.empty()) return absl::InvalidArgumentError(checker.fault);
  if (!parsed.is_object()) return absl::InvalidArgumentError("it is no OCI spec");
  return parsed;
}

}  // namespace rdmashim::oci
