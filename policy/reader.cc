#include "policy/reader.h"

#include <toml++/toml.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <functional>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "policy/names.h"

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

absl::Status Expected(const Entry& entry, const std::string& what) {
  return ErrorAt(entry.node.source(), absl::StrCat(entry.key, " takes ", what));
}

absl::Status ForEachItem(const Entry& entry,
                         const std::function<absl::Status(const Entry&)>& read) {
  const toml::array* items = entry.node.as_array();
  if (items == nullptr) return read(entry);
  for (const toml::node& item : *items) {
    if (absl::Status status = read({item, entry.key}); !status.ok()) return status;
  }
  return absl::OkStatus();
}

absl::Status ReadWords(const Entry& entry, std::span<const Word> words, uint32_t& bits) {
  bits = 0;
  return ForEachItem(entry, [&](const Entry& item) {
    for (const Word& word : words) {
      if (item.node.value<std::string_view>() != word.name.view()) continue;
      bits |= word.value;
      return absl::OkStatus();
    }
    const auto quote = [](std::string* out, const Word& word) {
      absl::StrAppend(out, "\"", word.name.c_str(), "\"");
    };
    return Expected(item, "a list of any of " + absl::StrJoin(words, ", ", quote));
  });
}

absl::Status ReadVersion(const Entry& entry, Policy& /*policy*/) {
  if (entry.node.value_exact<int64_t>() == 1) return absl::OkStatus();
  return Expected(entry, "1, the only version that this rdmashim reads");
}

absl::Status ReadDevices(const Entry& entry, Policy& policy) {
  std::vector<std::string>& devices = policy.devices.emplace();
  return ForEachItem(entry, [&](const Entry& item) {
    const std::string name = item.node.value_or(std::string());
    if (name.empty()) return Expected(item, "a list of quoted names, globs or PCI addresses");
    devices.push_back(name);
    return absl::OkStatus();
  });
}

absl::Status ReadLimit(const Entry& entry, std::optional<uint64_t>& limit) {
  const int64_t count = entry.node.value_exact<int64_t>().value_or(-1);
  if (count < 0) return Expected(entry, "a whole number, 0 or more");
  limit = count;
  return absl::OkStatus();
}

struct Setting {
  std::string key;
  std::function<absl::Status(const Entry&, Policy&)> read;
};

std::vector<Setting> Settings() {
  std::vector<Setting> settings = {
      {"version", ReadVersion},
      {"accept", [](const Entry& entry,
                    Policy& policy) { return ReadWords(entry, kGuarantees, policy.accepted); }},
      {"rdma.devices", ReadDevices},
      {"rdma.remote_access",
       [](const Entry& entry, Policy& policy) {
         return ReadWords(entry, kRemoteRights, policy.rules.remote_access);
       }},
  };
  for (const Word& word : kLimits) {
    settings.push_back({absl::StrCat("rdma.limits.", word.name.c_str()),
                        [&word](const Entry& entry, Policy& policy) {
                          return ReadLimit(entry, policy.limits[word.value]);
                        }});
  }
  return settings;
}

// NOLINTNEXTLINE(misc-no-recursion): no deeper than the longest key
absl::Status ReadTable(const toml::table& table, const std::string& prefix,
                       const std::vector<Setting>& settings, Policy& policy) {
  for (const auto& [name, node] : table) {
    const std::string key = prefix + std::string(name.str());
    const auto setting = std::ranges::find(settings, key, &Setting::key);
    const bool section = std::ranges::any_of(
        settings, [&](const Setting& known) { return known.key.starts_with(key + "."); });
    absl::Status status;
    if (setting != settings.end()) {
      status = setting->read({node, key}, policy);
    } else if (section && node.is_table()) {
      status = ReadTable(*node.as_table(), key + ".", settings, policy);
    } else if (section) {
      status = Expected({node, key}, absl::StrCat("a table; write [", key, "]"));
    } else {
      const auto key_of = [](std::string* out, const Setting& known) { *out += known.key; };
      status = ErrorAt(name.source(), absl::StrCat("unknown key ", key, "; the keys are ",
                                                   absl::StrJoin(settings, ", ", key_of)));
    }
    if (!status.ok()) return status;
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
  const toml::parse_result parsed = toml::parse(text, std::string_view(path));
  if (!parsed) return ErrorAt(parsed.error().source(), std::string(parsed.error().description()));
  Policy policy;
  if (absl::Status status = ReadTable(parsed.table(), "", Settings(), policy); !status.ok()) {
    return status;
  }
  return policy;
}

}  // namespace rdmashim::policy
