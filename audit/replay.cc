#include "audit/replay.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <map>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/json.h"
#include "base/json_integer.h"
#include "base/status_macros.h"
#include "policy/explain.h"
#include "policy/types.h"

namespace rdmashim::audit {
namespace {

using namespace std::string_view_literals;

// A line of a log as people have it: with syslog's prefixes, among other programs' lines, or joined
// to files that are not text.
struct LogLine {  // NOLINT(bugprone-exception-escape): moving a Json does not throw
  enum class Kind : uint8_t {
    kRecord,      // it is meant as one; its fields have not been checked
    kUnreadable,  // it may hold records
    kOther,       // another program's
  };

  Kind kind;
  Json record{};
  std::string cause{};  // why it is unreadable, and the remedy
};

constexpr size_t kLongestLine = size_t{1} << 20;
constexpr std::string_view kRecordStart = R"({"version":)";

// Other file formats, by the bytes that they begin with.
constexpr auto kOtherFormats = std::to_array<std::pair<std::string_view, const char*>>({
    {"\x1f\x8b", "it is compressed with gzip; unpack it with zcat"},
    {"\x28\xb5\x2f\xfd", "it is compressed with zstd; unpack it with zstdcat"},
    {"\xfd\x37zXZ", "it is compressed with xz; unpack it with xzcat"},
    {"BZh9", "it is compressed with bzip2; unpack it with bzcat"},
    {"LPKSHHRH", "it is systemd's journal; print it with journalctl"},
    {"\xff\xfe", "it is UTF-16; save it as UTF-8"},
    {"\xfe\xff", "it is UTF-16; save it as UTF-8"},
    {"{\0"sv, "it is UTF-16; save it as UTF-8"},
    {"\0{"sv, "it is UTF-16; save it as UTF-8"},
});

LogLine Unreadable(const char* cause) { return {LogLine::Kind::kUnreadable, {}, cause}; }

LogLine Classify(const std::string& line) {
  for (const auto& [start, cause] : kOtherFormats) {
    if (line.starts_with(start)) return Unreadable(cause);
  }
  if (line.find('\0') != std::string::npos) return Unreadable("it is not text; remove it");

  // Syslog puts its own words before the record.
  const size_t start =
      line.find(absl::StrContains(line, std::string(kRecordStart)) ? kRecordStart : "{");
  const std::string_view text = std::string_view(line).substr(std::min(start, line.size()));
  const bool tagged = !text.empty() && line.find("rdmashim[") < start;
  Json json = ParseShallow(text);
  if (json.is_object() && (tagged || json.contains("needs") || json.contains("lost") ||
                           (json.contains("sandbox") && json.contains("version")))) {
    return {LogLine::Kind::kRecord, std::move(json)};
  }
  if (absl::StrContains(line, R"(\"needs\")") || absl::StrContains(line, R"("needs":)")) {
    return Unreadable("it is cut short, quoted or reformatted; give each record whole, on a line");
  }
  const bool begins_as_one =
      text.starts_with(kRecordStart) || (start == 0 && kRecordStart.starts_with(text));
  if (!json.is_object() && (tagged || begins_as_one)) {
    return Unreadable("it is cut short or damaged; remove it");
  }
  return {LogLine::Kind::kOther};
}

// Whether rdma.devx = true lifts this need.
bool IsOfFirmware(const std::string& command, policy::Key key) {
  if (command == "MLX5_DEVX_UMEM_REG") return policy::RowOf(key).IsLimit();
  return command.starts_with("MLX5_DEVX_OBJ_") && key != policy::Key::kDevx &&
         key != policy::Key::kDevices;
}

using policy::Layers;

class Replay {
 public:
  explicit Replay(const Layers& layers) : layers_(layers) {}

  absl::Status Read(const std::string& path) {
    std::ifstream file(path);
    std::string buffer(kLongestLine, '\0');
    for (size_t number = 1; file.good(); ++number) {
      file.getline(buffer.data(), std::ssize(buffer));
      const auto size = static_cast<size_t>(file.gcount());
      if (file.fail() && size + 1 == kLongestLine) {
        return absl::InvalidArgumentError(absl::StrCat(
            path, ":", number, ": the line is longer than 1 MiB; check that it is the right file"));
      }
      const std::string line = buffer.substr(0, file.good() ? size - 1 : size);
      if (line.find_first_not_of(" \r\t") != std::string::npos)
        RETURN_IF_ERROR(Take(path, number, Classify(line)));
    }
    if (!file.eof()) {
      return absl::NotFoundError(
          absl::StrCat("cannot read the audit log ", path, ": ", strerror(errno)));
    }
    if (has_record_ || (unreadable_.empty() && other_lines_ == 0)) return absl::OkStatus();
    if (!unreadable_.empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat(path, " holds no audit record that can be read: ", cause_));
    }
    return absl::InvalidArgumentError(path +
                                      " holds no audit record of version 1; name a file that "
                                      "audit.file wrote, or use a newer rdmashim");
  }

  [[nodiscard]] Json Report() const {
    Json refusals = Json::array();
    for (const auto& [key, refusal] : refusals_) refusals.push_back(refusal);
    return {{"commands", commands_},
            {"has_allowed_commands", has_allowed_},
            {"lost", lost_},
            {"unreadable_lines", unreadable_},
            {"unreadable_cause", cause_},
            {"other_lines", other_lines_},
            {"would_refuse", refusals}};
  }

 private:
  absl::Status Take(const std::string& path, size_t number, const LogLine& line) {
    const Json& record = line.record;
    if (record.contains("version") && record["version"] != Auditor::kFormatVersion) {
      return absl::InvalidArgumentError(
          absl::StrCat(path, ":", number, ": this record is of version ",
                       Dump(record["version"]).substr(0, 20), "; use a newer rdmashim"));
    }
    if (line.kind == LogLine::Kind::kOther) {
      ++other_lines_;
    } else if (line.kind == LogLine::Kind::kRecord && Add(record)) {
      has_record_ = true;
    } else {
      if (unreadable_.empty()) {
        cause_ = !line.cause.empty()
                     ? line.cause
                     : "a field is missing or unknown; remove it, or use a newer rdmashim";
      }
      unreadable_.push_back(number);
    }
    return absl::OkStatus();
  }

  // Returns whether it is a record.
  bool Add(const Json& record) try {
    if (record.contains("lost")) {
      lost_ += IntegerIn<uint64_t>(record["lost"], "lost");
      return true;
    }
    if (record.contains("event")) return true;  // a flow or a change of policy needs nothing
    const auto count = IntegerIn<uint64_t>(record.at("count"), "count");
    for (const Json& item : record.at("needs").get_ref<const Json::array_t&>()) {
      const std::string value = item.at("value");
      const std::string pci_address = item.value("pci_address", "");
      std::optional<policy::Need> need = policy::ParseNeed(item.at("key"), value);
      if (!need) return false;
      const std::string uuid = item.value("uuid", "");
      if (!uuid.empty()) need->device = uuid;
      need->pci_address = pci_address;
      need->self = item.value("self", false);
      if (IsOfFirmware(record.at("command"), need->key))
        need->refused_by = layers_.Refusing(*need) & layers_.JudgingFirmware();
      if (item.value("probe", false) || policy::RowOf(need->key).IsFixed() ||
          layers_.Allows(*need)) {
        continue;
      }
      Count(*need, record.at("command"), count);
    }
    commands_ += count;
    has_allowed_ |= record.at("verdict") == "allowed";
    return true;
  } catch (const Json::exception&) {
    return false;
  }

  void Count(const policy::Need& need, const std::string& command, uint64_t count) {
    // The highest level beyond a limit says how far to raise that limit.
    const bool level = policy::RowOf(need.key).IsLimit();
    const std::string key = absl::StrCat(policy::NameOf(need.key), " ",
                                         level ? "" : policy::ValueOf(need), " ", command);
    Json& refusal = refusals_[key];
    const uint64_t before = refusal.is_null() ? 0 : refusal["count"].get<uint64_t>();
    if (before == 0 || (level && need.value > highest_[key])) {
      highest_[key] = need.value;
      refusal = {{"command", command},
                 {"rule", policy::NameOf(need.key)},
                 {"value", policy::ValueOf(need)},
                 {"reason", policy::Explain(layers_, need)}};
    }
    refusal["count"] = before + count;
  }

  const Layers& layers_;
  uint64_t commands_ = 0;
  uint64_t lost_ = 0;
  uint64_t other_lines_ = 0;
  bool has_record_ = false;
  bool has_allowed_ = false;
  std::string cause_;  // of the first unreadable line
  std::vector<size_t> unreadable_;
  std::map<std::string, Json> refusals_;
  std::map<std::string, uint64_t> highest_;
};

}  // namespace

absl::StatusOr<Json> ReplayLog(const Layers& layers, const std::string& path) {
  Replay replay(layers);
  RETURN_IF_ERROR(replay.Read(path));
  return replay.Report();
}

}  // namespace rdmashim::audit
