#include "policy/reader.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/site_file.h"
#include "base/status_macros.h"
#include "policy/implied.h"
#include "policy/toml.h"
#include "policy/types.h"

namespace rdmashim::policy {
namespace {

constexpr size_t kMaxFileBytes = 1 << 20;

absl::Status ErrorAt(const toml::source_region& where, const std::string& message) {
  return absl::InvalidArgumentError(absl::StrCat(where.path ? *where.path : "", ":",
                                                 where.begin.line, ":", where.begin.column, ": ",
                                                 message));
}

// Every scalar is read as text, so that a number in quotes means what the number does.
std::optional<std::string> TextOf(const KeyRow& row, const toml::node& node) {
  if (const auto* number = node.as_integer()) {
    const bool decimal =
        row.syntax.type != Type::kPkeys || number->flags() == toml::value_flags::none;
    return decimal ? absl::StrCat(**number) : absl::StrCat("0x", absl::Hex(**number));
  }
  if (node.is_boolean()) return **node.as_boolean() ? "true" : "false";
  return node.value_exact<std::string>();
}

absl::Status ReadEntry(const KeyRow& row, const toml::node& node, Draft& draft) {
  const TypeRow& type = TypeOf(row.key);
  const std::optional<std::string> text = TextOf(row, node);
  draft.quoted = node.is_string();
  const bool usable = text && (type.form != Form::kString || node.is_string());
  absl::Status status = type.read(row, usable ? *text : "", draft);
  if (status.ok()) return status;
  constexpr size_t kMostQuoted = 60;
  const toml::array* const list = node.as_array();
  const std::string found = text ? "\"" + absl::CEscape(text->substr(0, kMostQuoted)) + "\""
                            : list == nullptr ? "this"
                            : list->empty()   ? "an empty list"
                                              : "a list";
  const std::string verb =
      draft.name ? absl::StrCat(" cannot map \"", absl::CEscape(draft.name->substr(0, kMostQuoted)),
                                "\" to ")
                 : " cannot be ";
  return ErrorAt(node.source(),
                 absl::StrCat(NameOf(row.key), verb, found, "; it takes ", status.message()));
}

absl::Status ReadValue(const KeyRow& row, const toml::node& node, Value& value) {
  Draft draft;
  // An empty list would choose no GID, and so is an error there.
  if (node.is_array() && TypeOf(row.key).form == Form::kList &&
      (row.syntax.type != Type::kGidChoice || !node.as_array()->empty())) {
    for (const toml::node& item : *node.as_array()) RETURN_IF_ERROR(ReadEntry(row, item, draft));
  } else if (node.is_table() && TypeOf(row.key).form == Form::kTable && !node.as_table()->empty()) {
    for (const auto& [name, item] : *node.as_table()) {
      draft.name = name.str();
      RETURN_IF_ERROR(ReadEntry(row, item, draft));
    }
  } else {
    RETURN_IF_ERROR(ReadEntry(row, node, draft));
  }
  value = std::move(draft).Finish();
  return absl::OkStatus();
}

size_t EditDistance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (absl::ascii_tolower(letter) == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

// Compares the last part of each name, so that a key in the wrong table is found too.
std::string NearestKey(const std::string& prefix, std::string_view name) {
  std::vector<std::string> keys;
  keys.reserve(kTables.size() + kKeys.size());
  for (const Table& table : kTables) keys.emplace_back(table.name);
  for (const KeyRow& row : kKeys) {
    if (!row.IsFixed()) keys.emplace_back(row.name);
  }
  constexpr size_t kMostCompared = 64;
  return std::ranges::min(keys, {}, [&](const std::string& key) {
    return std::pair(EditDistance(name.substr(0, kMostCompared), key.substr(key.rfind('.') + 1)),
                     !key.starts_with(prefix));
  });
}

// NOLINTNEXTLINE(misc-no-recursion): no deeper than the longest key
absl::Status ReadTable(const toml::table& table, const std::string& prefix, Policy& policy) {
  for (const auto& [name, node] : table) {
    // A quoted name with a dot in it is one name, and could otherwise set a key a second time.
    const bool dotted = name.str().find('.') != std::string_view::npos;
    const std::string key =
        prefix + (dotted ? "\"" : "") + std::string(name.str()) + (dotted ? "\"" : "");
    const auto* row = std::ranges::find(kKeys, key, &KeyRow::name);
    const bool section = std::ranges::count(kTables, key, &Table::name) != 0;
    absl::Status status;
    if (row != kKeys.end() && !row->IsFixed()) {
      status = ReadValue(*row, node, policy[row->key]);
    } else if (section && node.is_table()) {
      status = ReadTable(*node.as_table(), key + ".", policy);
    } else if (section) {
      status = ErrorAt(node.source(), absl::StrCat(key, " is a table; write [", key, "]"));
    } else {
      status = ErrorAt(name.source(),
                       absl::StrCat("unknown key ", absl::Utf8SafeCEscape(key.substr(0, 100)),
                                    "; the nearest is ", NearestKey(prefix, name.str())));
    }
    if (!status.ok()) return status;
  }
  return absl::OkStatus();
}

// The length of the comment or the string that `text` begins with, or else 1.
size_t TokenSize(std::string_view text) {
  if (text[0] == '#') return std::min(text.find('\n'), text.size());
  if (text[0] != '"' && text[0] != '\'') return 1;
  const bool multiline = text.starts_with(std::string(3, text[0]));
  const std::string_view delimiter = text.substr(0, multiline ? 3 : 1);
  size_t at = delimiter.size();
  while (at < text.size() && !text.substr(at).starts_with(delimiter))
    at += text[0] == '"' && text[at] == '\\' ? 2 : 1;
  // A multi-line string may have quotes of its own just before its delimiter.
  return std::min(multiline ? text.find_first_not_of(text[0], at) : at + 1, text.size());
}

// Refuses text for which toml++ would give a poor message, or overflow the stack.
absl::Status CheckText(std::string_view text, const std::string& path) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff") ||
      text.substr(0, 2).find('\0') != std::string_view::npos) {
    return absl::InvalidArgumentError(path + ":1:1: the file is UTF-16; save it as UTF-8");
  }
  // toml++ bounds the nesting of values, but builds and frees a table for each part of a dotted key
  // by recursion. Outside strings and comments, only a key has many dots.
  constexpr size_t kMostDots = 1000;
  size_t dots = 0;
  for (size_t at = 0; at < text.size(); at += TokenSize(text.substr(at))) {
    if (text[at] == '\n') dots = 0;
    if (text[at] == '.' && ++dots > kMostDots) {
      return absl::InvalidArgumentError(
          absl::StrCat(path, ":", 1 + std::ranges::count(text.substr(0, at), '\n'),
                       ":1: a key is nested absurdly deep; check that this is the right file"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> ReadPolicyText(const std::string& path) {
  // A job's own file is not waited for, as its launcher may have written it and still have it open.
  absl::StatusOr<std::string> text = path.starts_with("/etc/rdmashim/")
                                         ? ReadSiteFile(path, kMaxFileBytes)
                                         : ReadWholeFile(path, kMaxFileBytes + 1);
  if (text.ok() ? text->size() > kMaxFileBytes : absl::IsOutOfRange(text.status())) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the policy ", path, " is larger than 1 MiB; check that it is the right file"));
  }
  if (text.ok() || absl::IsUnavailable(text.status())) return text;
  return absl::NotFoundError(absl::StrCat(
      "cannot read the policy ", absl::StripPrefix(text.status().message(), "cannot read "),
      "; name a readable TOML file"));
}

absl::StatusOr<Policy> ParsePolicy(std::string_view text, const std::string& path) {
  RETURN_IF_ERROR(CheckText(text, path));
  const toml::parse_result parsed = toml::parse(text, std::string_view(path));
  if (!parsed) return ErrorAt(parsed.error().source(), std::string(parsed.error().description()));
  Policy policy;
  RETURN_IF_ERROR(ReadTable(parsed.table(), "", policy));
  ApplyImpliedDefaults(policy);
  for (const Key key : {Key::kAuditRecord, Key::kAuditFlows}) {
    if (policy[key].number == 0 || !policy.audit_file().empty()) continue;
    return ErrorAt(parsed.table().at_path(NameOf(key)).node()->source(),
                   NameOf(key) + " has nowhere to write; set audit.file");
  }
  return policy;
}

}  // namespace rdmashim::policy
