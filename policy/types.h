// What each Type of key does. A new key of an existing type needs nothing here.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "policy/policy.h"

namespace rdmashim::policy {

// A Value while its entries are being read.
struct Draft {
  [[nodiscard]] Value Finish() &&;

  Value value;
  bool quoted = false;              // whether the entry that is being read is a TOML string
  std::optional<std::string> name;  // of that entry, if it is in a table
  size_t host_names = 0;            // how many nodes the "host:" entries so far name
  size_t pod_entries = 0;
  std::vector<RangeSet<verbs::Gid>::Range> addresses;
  std::vector<RangeSet<uint64_t>::Range> numbers;
};

// What the file may have under a key. A single value stands for a list of one, or for a
// table whose only entry is `other`.
enum class Form : uint8_t { kScalar, kString, kList, kTable };

// Which part of its Value `check` shows.
enum class Shown : uint8_t { kNothing, kEntries, kWords, kBoolean, kLevel, kNumber };

struct TypeRow {
  Type type;
  Form form;
  Shown shown;
  bool quoted;  // whether a need's value is written as a TOML string

  // Adds one entry of the file. An error says what the key takes instead.
  absl::Status (*read)(const KeyRow&, const std::string& text, Draft&);
  // For Combine::kIntersect, when both are bounded. Null if the type has no exact intersection.
  void (*intersect)(Value& ours, const Value& theirs);

  // The rest is for rules alone.
  bool (*allows)(const Value&, const Need&) = nullptr;
  std::string (*format)(const Need&) = nullptr;
  bool (*parse)(const std::string& text, Need&) = nullptr;  // the reverse of `format`
  // Why a need is refused. $0 is the key, $1 the need's value, and $2 the policy's.
  const char* refusal = nullptr;
};

const TypeRow& TypeOf(Key key);

// "rdma.peers", "rdma.limits.qps".
inline std::string NameOf(Key key) { return std::string(RowOf(key).name); }

// As it would be written under its key: "192.0.2.7", "lid:3", "rc", "true", "4MiB".
std::string ValueOf(const Need& need);

// For Type::kLevel, with quotes unless it is true or false.
std::string LiteralOf(const Need& level);

// The reverse of NameOf and ValueOf. The need may point into `value`.
std::optional<Need> ParseNeed(const std::string& key, const std::string& value);

// Whether the value of `accept` covers this version of NVIDIA's driver.
bool ListsDriver(const Value& accept, const std::string& version);

}  // namespace rdmashim::policy
