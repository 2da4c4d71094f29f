#include "audit/replay.h"

#include <cstring>
#include <map>

#include "absl/strings/str_cat.h"
#include "audit/log_lines.h"
#include "base/json_integer.h"
#include "base/status_macros.h"
#include "policy/explain.h"
#include "policy/types.h"

namespace rdmashim::audit {
namespace {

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
    absl::Status status = ForEachLogLine(
        path, [&](size_t number, const LogLine& line) { return Take(path, number, line); });
    if (!status.ok() || has_record_) return status;
    if (!unreadable_.empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat(path, " holds no audit record that can be read: ", cause_));
    }
    if (other_lines_ == 0) return status;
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
    // Of the levels beyond a limit, the highest says how far to raise it.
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
