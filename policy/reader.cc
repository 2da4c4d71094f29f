#include "policy/reader.h"

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "policy/names.h"
#include "policy/toml.h"
#include "policy/values.h"
#include "policy/wording.h"

namespace rdmashim::policy {
namespace {

constexpr size_t kMaxFileBytes = 1 << 20;

// A value in the file, under its dotted key.
struct Entry {
  const toml::node& node;
  const std::string& key;
};

absl::Status ErrorAt(const toml::source_region& where, const std::string& message) {
  return absl::InvalidArgumentError(absl::StrCat(where.path ? *where.path : "", ":",
                                                 where.begin.line, ":", where.begin.column, ": ",
                                                 message));
}

// Every scalar is read as text, so that a number in quotes means what the number does.
std::optional<std::string> TextOf(const toml::node& node) {
  if (node.is_integer()) return absl::StrCat(**node.as_integer());
  if (node.is_boolean()) return **node.as_boolean() ? "true" : "false";
  return node.value_exact<std::string>();
}

// Gives a scalar's text to `read`, whose error says what it takes instead.
using ReadText = std::function<absl::Status(const std::string&)>;

absl::Status ReadOne(const Entry& entry, const ReadText& read) {
  const std::optional<std::string> text = TextOf(entry.node);
  absl::Status status = read(text.value_or(""));
  if (status.ok()) return status;
  constexpr size_t kMostQuoted = 60;
  const std::string found = text ? "\"" + absl::CEscape(text->substr(0, kMostQuoted)) + "\""
                            : entry.node.is_array() ? "a list"
                                                    : "this";
  return ErrorAt(entry.node.source(),
                 absl::StrCat(entry.key, " cannot be ", found, "; it takes ", status.message()));
}

// A single value stands for a list of one.
absl::Status ReadEach(const Entry& entry, const ReadText& read) {
  const toml::array* items = entry.node.as_array();
  if (items == nullptr) return ReadOne(entry, read);
  for (const toml::node& item : *items) {
    if (absl::Status status = ReadOne({item, entry.key}, read); !status.ok()) return status;
  }
  return absl::OkStatus();
}

absl::Status ReadWords(const Entry& entry, std::span<const Word> words, uint32_t& bits) {
  bits = 0;
  return ReadEach(entry, [&](const std::string& text) {
    const absl::StatusOr<uint32_t> bit = ParseWord(text, words);
    bits |= bit.value_or(0);
    return bit.status();
  });
}

absl::Status ReadChoice(const Entry& entry, const char* yes, const char* no, bool& chosen) {
  return ReadOne(entry, [&](const std::string& text) {
    const absl::StatusOr<uint32_t> value =
        ParseWord(text, std::to_array<Word>({{yes, 1}, {no, 0}}));
    chosen = value.value_or(0) != 0;
    return value.status();
  });
}

absl::Status ReadName(const std::string& text, const char* expected, std::string& name) {
  name = std::string(absl::StripAsciiWhitespace(text));
  const bool bad = name.empty() || std::ranges::any_of(name, absl::ascii_iscntrl);
  return bad ? absl::InvalidArgumentError(expected) : absl::OkStatus();
}

absl::Status ReadVersion(const Entry& entry, Policy& /*policy*/) {
  return ReadOne(entry, [](const std::string& text) {
    if (text == "1") return absl::OkStatus();
    return absl::InvalidArgumentError("1, the only version that this rdmashim reads");
  });
}

absl::Status ReadDevices(const Entry& entry, Policy& policy) {
  std::vector<std::string>& devices = policy.devices.emplace();
  return ReadEach(entry, [&](const std::string& text) {
    // A bare number would be a GPU's way of naming a device.
    const std::string name = ParseNumber(text, UINT64_MAX).ok() ? "" : text;
    return ReadName(name, "quoted names, globs or PCI addresses", devices.emplace_back());
  });
}

absl::Status ReadGpus(const Entry& entry, Policy& policy) {
  std::vector<std::string>& gpus = policy.gpu.devices.emplace();
  return ReadEach(entry, [&](const std::string& text) {
    const absl::StatusOr<std::string> gpu = ParseGpu(text);
    gpus.push_back(gpu.value_or(""));
    return gpu.status();
  });
}

absl::Status ReadAccepted(const Entry& entry, Policy& policy) {
  return ReadEach(entry, [&](const std::string& text) {
    const std::string plain(absl::StripAsciiWhitespace(text));
    if (plain.size() >= 3 && plain.find_first_not_of("0123456789.") == std::string::npos) {
      policy.accepted_drivers.push_back(plain);
      return absl::OkStatus();
    }
    const absl::StatusOr<uint32_t> bit = ParseWord(text, kGuarantees);
    policy.accepted |= bit.value_or(0);
    return bit.ok() ? absl::OkStatus()
                    : absl::InvalidArgumentError(absl::StrCat(
                          bit.status().message(), ", or a quoted NVIDIA driver version"));
  });
}

// Peers and sources.
absl::Status ReadAddresses(const Entry& entry, Rule rule, Listed& listed) {
  std::vector<RangeSet<verbs::Gid>::Range> prefixes;
  std::vector<RangeSet<uint64_t>::Range> lids;
  const auto keep = [](const auto& range, auto& ranges) {
    if (range.ok()) ranges.push_back(*range);
    return range.status();
  };
  absl::Status status = ReadEach(entry, [&](const std::string& text) {
    const std::string& plain =
        listed.written.emplace_back(absl::AsciiStrToLower(absl::StripAsciiWhitespace(text)));
    if (rule == Rule::kPeers && plain.starts_with("lid:")) {
      return keep(ParseLids(plain.substr(4)), lids);
    }
    if (rule != Rule::kPeers || plain != "self") return keep(ParsePrefix(plain), prefixes);
    listed.self = true;
    return absl::OkStatus();
  });
  listed.addresses = RangeSet(std::move(prefixes));
  listed.numbers = RangeSet(std::move(lids));
  return status;
}

absl::Status ReadNumbers(const Entry& entry, Rule rule, uint64_t most, Listed& listed) {
  std::vector<RangeSet<uint64_t>::Range> numbers;
  absl::Status status = ReadEach(entry, [&](const std::string& text) {
    const absl::StatusOr<uint64_t> number = ParseNumber(text, most);
    numbers.emplace_back(number.value_or(0), number.value_or(0));
    listed.written.push_back(ValueOf({.rule = rule, .value = number.value_or(0)}));
    return number.status();
  });
  listed.numbers = RangeSet(std::move(numbers));
  return status;
}

absl::Status ReadLimit(const Entry& entry, const Word& word, Policy& policy) {
  return ReadOne(entry, [&](const std::string& text) {
    const bool size = word.value == static_cast<uint32_t>(verbs::Resource::kPinnedBytes);
    const absl::StatusOr<uint64_t> limit = size ? ParseSize(text) : ParseNumber(text, UINT64_MAX);
    policy.limits[word.value] = limit.value_or(0);
    return limit.status();
  });
}

struct Setting {
  std::string key;
  std::function<absl::Status(const Entry&, Policy&)> read;
};

using E = const Entry&;

std::vector<Setting> GpuSettings() {
  const auto feature = [](const char* key, bool GpuRules::*on) {
    return Setting{key, [=](E e, Policy& p) { return ReadChoice(e, "true", "false", p.gpu.*on); }};
  };
  return {
      {"gpu.devices", ReadGpus},
      {"gpu.capabilities",
       [](E e, Policy& p) { return ReadWords(e, kCapabilityWords, p.gpu.capabilities); }},
      {"gpu.dmabuf",
       [](E e, Policy& p) {
         p.gpu.names_dmabuf = true;
         return ReadChoice(e, "true", "false", p.rules.dmabuf);
       }},
      feature("gpu.peermem", &GpuRules::peermem),
      feature("gpu.storage", &GpuRules::storage),
      feature("gpu.gdrcopy", &GpuRules::gdrcopy),
      {"gpu.imex_channels",
       [](E e, Policy& p) {
         return ReadNumbers(e, Rule::kImexChannels, UINT16_MAX, p.listed[Rule::kImexChannels]);
       }},
  };
}

std::vector<Setting> Settings() {
  const auto key = [](Rule rule) { return InfoOf(rule).key.c_str(); };
  const auto addresses = [&](Rule rule) {
    return Setting{key(rule),
                   [=](E e, Policy& p) { return ReadAddresses(e, rule, p.listed[rule]); }};
  };
  const auto numbers = [&](Rule rule, uint64_t most) {
    return Setting{key(rule),
                   [=](E e, Policy& p) { return ReadNumbers(e, rule, most, p.listed[rule]); }};
  };
  const auto feature = [&](Rule rule, bool Rules::*on) {
    return Setting{key(rule),
                   [=](E e, Policy& p) { return ReadChoice(e, "true", "false", p.rules.*on); }};
  };
  std::vector<Setting> settings = {
      {"version", ReadVersion},
      {"mode", [](E e, Policy& p) { return ReadChoice(e, "enforce", "audit", p.enforce); }},
      {"accept", ReadAccepted},
      {key(Rule::kDevices), ReadDevices},
      {key(Rule::kQpTypes),
       [](E e, Policy& p) {
         p.names_qp_types = true;
         return ReadWords(e, kQpTypeWords, p.rules.qp_types);
       }},
      {key(Rule::kRemoteAccess),
       [](E e, Policy& p) { return ReadWords(e, kRemoteRights, p.rules.remote_access); }},
      addresses(Rule::kPeers),
      addresses(Rule::kSources),
      numbers(Rule::kPkeys, UINT16_MAX),
      numbers(Rule::kTrafficClasses, UINT8_MAX),
      numbers(Rule::kServiceLevels, 15),
      feature(Rule::kRdmaCm, &Rules::rdma_cm),
      feature(Rule::kDevx, &Rules::devx),
      feature(Rule::kFlowSteering, &Rules::flow_steering),
      {"audit.file",
       [](E e, Policy& p) {
         return ReadOne(e, [&](const std::string& text) {
           absl::Status status =
               ReadName(e.node.is_string() ? text : "", "a path, or \"syslog\"", p.audit_file);
           if (absl::EqualsIgnoreCase(p.audit_file, std::string(kSyslog))) p.audit_file = kSyslog;
           return status;
         });
       }},
      {"audit.record",
       [](E e, Policy& p) { return ReadChoice(e, "all", "refusals", p.audit_all); }},
  };
  for (const Word& word : kLimits) {
    settings.push_back({absl::StrCat(key(Rule::kLimits), ".", word.name.c_str()),
                        [&word](E e, Policy& p) { return ReadLimit(e, word, p); }});
  }
  std::ranges::move(GpuSettings(), std::back_inserter(settings));
  return settings;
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

// By the last part of the name, so that a key in the wrong table is found too.
std::string NearestKey(const std::string& prefix, std::string_view name,
                       const std::vector<Setting>& settings) {
  std::vector<std::string> keys = {"rdma", "rdma.limits", "gpu", "audit"};
  for (const Setting& setting : settings) keys.push_back(setting.key);
  constexpr size_t kMostCompared = 64;
  return std::ranges::min(keys, {}, [&](const std::string& key) {
    return std::pair(EditDistance(name.substr(0, kMostCompared), key.substr(key.rfind('.') + 1)),
                     !key.starts_with(prefix));
  });
}

// NOLINTNEXTLINE(misc-no-recursion): no deeper than the longest key
absl::Status ReadTable(const toml::table& table, const std::string& prefix,
                       const std::vector<Setting>& settings, Policy& policy) {
  for (const auto& [name, node] : table) {
    // A quoted name with a dot in it is one name, and could otherwise set a key a second time.
    const bool dotted = name.str().find('.') != std::string_view::npos;
    const std::string key =
        prefix + (dotted ? "\"" : "") + std::string(name.str()) + (dotted ? "\"" : "");
    const auto setting = std::ranges::find(settings, key, &Setting::key);
    const bool section = std::ranges::any_of(
        settings, [&](const Setting& known) { return known.key.starts_with(key + "."); });
    absl::Status status;
    if (setting != settings.end()) {
      status = setting->read({node, key}, policy);
    } else if (section && node.is_table()) {
      status = ReadTable(*node.as_table(), key + ".", settings, policy);
    } else if (section) {
      status = ErrorAt(node.source(), absl::StrCat(key, " is a table; write [", key, "]"));
    } else {
      status = ErrorAt(name.source(),
                       absl::StrCat("unknown key ", absl::Utf8SafeCEscape(key.substr(0, 100)),
                                    "; the nearest is ", NearestKey(prefix, name.str(), settings)));
    }
    if (!status.ok()) return status;
  }
  return absl::OkStatus();
}

// What the parser would explain badly, or not survive.
absl::Status CheckText(std::string_view text, const std::string& path) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff") ||
      text.substr(0, 2).find('\0') != std::string_view::npos) {
    return absl::InvalidArgumentError(path + ":1:1: the file is UTF-16; save it as UTF-8");
  }
  // toml++ bounds the nesting of values, but builds and frees a table for each part of a dotted key
  // by recursion. Dots in values are few between one comma and the next.
  constexpr size_t kMostDots = 1000;
  size_t line = 1;
  size_t dots = 0;
  char quote = '\0';
  for (const char letter : text) {
    if (letter == '\n') ++line;
    if (letter == '\n' || letter == quote) {
      quote = '\0';
    } else if (quote == '\0' && (letter == '"' || letter == '\'')) {
      quote = letter;
    }
    if (letter == '\n' || (letter == ',' && quote == '\0')) dots = 0;
    if (letter == '.' && ++dots > kMostDots) {
      return absl::InvalidArgumentError(absl::StrCat(
          path, ":", line, ":1: a key is nested absurdly deep; check that this is the right file"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> ReadPolicyText(const std::string& path) {
  const std::unique_ptr<FILE, decltype(&fclose)> file(fopen(path.c_str(), "rbe"), fclose);
  std::string text;
  std::array<char, 16384> chunk{};
  while (file != nullptr && text.size() <= kMaxFileBytes) {
    const size_t size = fread(chunk.data(), 1, chunk.size(), file.get());
    if (size == 0) break;
    text.append(chunk.data(), size);
  }
  if (file == nullptr || ferror(file.get()) != 0) {
    return absl::NotFoundError(absl::StrCat("cannot read the policy ", path, ": ", strerror(errno),
                                            "; name a readable TOML file"));
  }
  if (text.size() > kMaxFileBytes) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the policy ", path, " is larger than 1 MiB; check that it is the right file"));
  }
  return text;
}

absl::StatusOr<Policy> ParsePolicy(std::string_view text, const std::string& path) {
  if (absl::Status status = CheckText(text, path); !status.ok()) return status;
  const toml::parse_result parsed = toml::parse(text, std::string_view(path));
  if (!parsed) return ErrorAt(parsed.error().source(), std::string(parsed.error().description()));
  Policy policy;
  if (absl::Status status = ReadTable(parsed.table(), "", Settings(), policy); !status.ok()) {
    return status;
  }
  if (policy.RestrictsPaths() && !policy.names_qp_types) {
    policy.rules.qp_types &= ~kUnconnectedTypes;
  }
  if (policy.audit_all && policy.audit_file.empty()) {
    return ErrorAt(parsed.table().at_path("audit.record").node()->source(),
                   "audit.record has nowhere to write; set audit.file");
  }
  return policy;
}

}  // namespace rdmashim::policy
