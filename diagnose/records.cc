#include "diagnose/records.h"

#include <algorithm>
#include <stdexcept>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"

namespace rdmashim::diagnose {
namespace {

using control::Ending;

template <typename T>
concept Logged = requires { T::kFieldNames; };
template <typename T>
concept Optional = std::same_as<T, std::optional<typename T::value_type>>;

void ForEachField(Logged auto& value, auto visit) {
  const std::vector<std::string> names = absl::StrSplit(value.kFieldNames, ", ");
  auto name = names.begin();
  std::apply([&](auto&... field) { (visit(*name++, field), ...); }, value.Fields());
}

// A field that is absent is left out.
template <typename T>
Json Write(const T& value) {
  if constexpr (Logged<T>) {
    Json object = Json::object();
    ForEachField(value, [&](const std::string& name, const auto& field) {
      if (Json written = Write(field); !written.is_null()) object[name] = std::move(written);
    });
    return object;
  } else if constexpr (Optional<T>) {
    return value ? Write(*value) : Json();
  } else if constexpr (std::is_enum_v<T>) {
    return control::NameOf(value);
  } else {
    return value;
  }
}

// Throws if a type or a name is wrong.
template <typename T>
T Read(const Json& json) {
  if constexpr (Logged<T>) {
    T value;
    const auto& object = json.get_ref<const Json::object_t&>();
    ForEachField(value, [&]<typename Field>(const std::string& name, Field& field) {
      if (const auto found = object.find(name); found != object.end())
        field = Read<Field>(found->second);
    });
    return value;
  } else if constexpr (Optional<T>) {
    return json.is_null() ? T() : Read<typename T::value_type>(json);
  } else if constexpr (std::is_enum_v<T>) {
    const auto names = NamesOf(T());
    const auto found = std::ranges::find(names, json.get<std::string>());
    if (found == names.end()) throw std::out_of_range("no such name");
    return static_cast<T>(found - names.begin());
  } else {
    return json.get<T>();
  }
}

int64_t TimeOf(const Json& record) {
  absl::Time time;
  absl::ParseTime(absl::RFC3339_full, record.value("time", ""), &time, nullptr);
  return std::clamp<int64_t>(absl::ToUnixMillis(time), 0, int64_t{1} << 50);
}

// The index of the item in the list, which gains it if it has none that is the same.
template <typename T>
uint32_t Intern(std::vector<T>& list, T item, auto identity) {
  const auto found = std::ranges::find(list, identity(item), identity);
  const auto index = static_cast<uint32_t>(found - list.begin());
  if (found == list.end()) list.push_back(std::move(item));
  return index;
}

bool AddEndings(const Json& record, Snapshot& snapshot) {
  Snapshot own = {.processes = {Read<Snapshot::Process>(record.at("process"))},
                  .ports = {Read<Snapshot::Port>(record.at("port"))}};
  for (const Json& qp : record.at("qps").get_ref<const Json::array_t&>())
    own.ends.push_back({.qp = Read<Snapshot::Qp>(qp)});
  if (!own.IsWellFormed()) return false;
  std::optional<uint32_t> path;
  if (record.contains("path")) {
    snapshot.paths.push_back(Read<Snapshot::Path>(record["path"]));
    path = snapshot.paths.size() - 1;
  }
  const uint32_t process = Intern(snapshot.processes, own.processes[0],
                                  [](const auto& one) { return std::pair(one.pid, one.began_ms); });
  const uint32_t port = Intern(snapshot.ports, own.ports[0],
                               [](const auto& one) { return std::pair(one.device, one.number); });
  for (const Snapshot::End& end : own.ends) snapshot.ends.push_back({process, port, path, end.qp});
  return true;
}

int GravityOf(const Snapshot& snapshot, const Snapshot::End& end) {
  if (end.qp.has_failed || end.qp.ending == Ending::kCut) return 2;
  const bool is_left_open = end.qp.ending == Ending::kClosed || end.qp.ending == Ending::kNone;
  return is_left_open && snapshot.processes[end.process].wait_status != 0 ? 1 : 0;
}

// The gravest QP of each process comes before the second of any, so that each exit is among them.
std::vector<const Snapshot::End*> GravestEnds(const Snapshot& snapshot, size_t most) {
  std::vector<std::tuple<size_t, int, const Snapshot::End*>> ranked;
  ranked.reserve(snapshot.ends.size());
  for (const Snapshot::End& end : snapshot.ends)
    ranked.emplace_back(0, -GravityOf(snapshot, end), &end);
  std::ranges::sort(ranked);
  std::map<uint32_t, size_t> counts;
  for (auto& [turn, gravity, end] : ranked) turn = counts[end->process]++;
  std::ranges::sort(ranked);
  std::vector<const Snapshot::End*> ends(std::min(ranked.size(), most));
  for (size_t i = 0; i < ends.size(); ++i) ends[i] = std::get<2>(ranked[i]);
  return ends;
}

// The key of [rdma.set] that makes a job ask for what this rule allows.
std::string SettingInstead(const std::string& rule) {
  constexpr auto kSettings = std::to_array<std::pair<std::string_view, const char*>>(
      {{"rdma.sources", "gid"},
       {"foreign_source", "gid"},
       {"rdma.traffic_classes", "traffic_class"},
       {"rdma.service_levels", "service_level"}});
  for (const auto& [refusing, setting] : kSettings) {
    if (rule == refusing) return absl::StrCat("; or have rdma.set.", setting, " choose for it");
  }
  return "";
}

}  // namespace

Json FieldsOf(const Snapshot::Failure& failure) { return Write(failure); }

Snapshot Abridged(const Snapshot& snapshot, size_t most_ends) {
  Snapshot kept = snapshot;
  kept.lacks_ends = true;
  kept.processes.clear(), kept.paths.clear(), kept.ends.clear(), kept.counts.clear();
  std::map<uint32_t, uint32_t> processes;
  std::map<uint32_t, uint32_t> paths;
  const auto keep = [](uint32_t index, auto& indexes, const auto& from, auto& to) {
    const auto [found, is_new] = indexes.try_emplace(index, to.size());
    if (is_new) to.push_back(from[index]);
    return found->second;
  };
  for (const Snapshot::End* one : GravestEnds(snapshot, most_ends)) {
    Snapshot::End& end = kept.ends.emplace_back(*one);
    end.process = keep(end.process, processes, snapshot.processes, kept.processes);
    if (end.path) end.path = keep(*end.path, paths, snapshot.paths, kept.paths);
  }
  for (Snapshot::Count count : snapshot.counts) {
    if (count.process && !processes.contains(*count.process)) continue;
    if (count.process) count.process = processes[*count.process];
    kept.counts.push_back(count);
  }
  return kept;
}

std::vector<std::pair<Snapshot::Process, Json>> EndingRecordsOf(const Snapshot& snapshot) {
  constexpr size_t kMostQps = 128;
  constexpr size_t kMostInARecord = 3;  // as syslog cuts a long line
  std::vector<const Snapshot::End*> ends = GravestEnds(snapshot, kMostQps);
  if (ends.empty() || GravityOf(snapshot, *ends[0]) == 0) return {};
  const auto group = [](const Snapshot::End* end) { return std::pair(end->process, end->path); };
  std::ranges::sort(ends, {}, [&](const Snapshot::End* end) { return std::pair(group(end), end); });

  std::vector<std::pair<Snapshot::Process, Json>> records;
  for (size_t i = 0; i < ends.size(); ++i) {
    const Snapshot::End& end = *ends[i];
    if (i == 0 || group(&end) != group(ends[i - 1]) ||
        records.back().second["qps"].size() == kMostInARecord) {
      Json port = Write(snapshot.ports[end.port]);
      port.erase("addresses");
      const Snapshot::Process& process = snapshot.processes[end.process];
      records.emplace_back(process, Json{{"process", Write(process)}, {"port", std::move(port)}});
      if (end.path) records.back().second["path"] = Write(snapshot.paths[*end.path]);
    }
    records.back().second["qps"].push_back(Write(end.qp));
  }
  return records;
}

std::optional<Snapshot::Failure> RefusalIn(const Json& record) {
  const std::string rule = record.value("rule", "");
  if (record.value("verdict", "") != "refused" ||
      !(record.contains("device") || rule.starts_with("rdma.") || rule.starts_with("gpu.")))
    return std::nullopt;
  const std::string reason = record.value("reason", "");
  const bool is_cut = absl::StrContains(reason, "`rdmashim uncut`");
  const int64_t time = TimeOf(record);
  return Snapshot::Failure{
      {.pid = record.value("pid", 0),
       .program = record.value("program", ""),
       .rank = Read<std::optional<uint32_t>>(record.value("rank", Json())),
       .began_ms = time},
      record.value("device", ""),
      time,
      {is_cut ? Cause::kCut : Cause::kRefused,
       absl::StrCat("rdmashim refused ", record.value("command", ""), ": ", reason),
       is_cut ? "ask the operator to lift the cut"
              : absl::StrCat("change what the job asks for, or ", rule, " in ",
                             record.value("layer", "its policy"), SettingInstead(rule))}};
}

bool MayHaveCut(const Json& record) {
  const std::string event = record.value("event", "");
  return event == "cut" || (event == "apply" && record.value("cut", 0) != 0);
}

std::string CutText(const Json& change) {
  const std::string reason = change.value("reason", "");
  return absl::StrCat("an operator's `", change.value("event", ""), "` at ",
                      change.value("time", ""),
                      reason.empty() ? "" : absl::StrCat(" (", reason, ")"));
}

bool RecordedWitnesses::Add(const Json& record) try {
  const std::string event = record.value("event", "");
  std::optional<Snapshot::Failure> failure =
      event == kFailureEvent ? Read<Snapshot::Failure>(record) : RefusalIn(record);
  const bool is_change = MayHaveCut(record);
  if (!failure && !is_change && event != kEndingEvent) return true;
  Snapshot& snapshot = snapshots_[{record.value("host", ""), record.value("sandbox", "")}];
  snapshot.taken_ms = std::max(snapshot.taken_ms, TimeOf(record));
  if (event == kFailureEvent) failure->process.exited_ms = failure->failed_ms;
  if (is_change) snapshot.cut = CutText(record);
  if (event == kEndingEvent) return AddEndings(record, snapshot);
  if (!failure) return true;
  if (!Snapshot{.failures = {*failure}}.IsWellFormed()) return false;
  snapshot.failures.push_back(*std::move(failure));
  return true;
} catch (const Json::exception&) {
  return false;
} catch (const std::out_of_range&) {
  return false;
}

std::vector<Witness> RecordedWitnesses::Take() && {
  std::vector<Witness> witnesses;
  for (auto& [id, snapshot] : snapshots_) {
    snapshot.lacks_ends = true;
    witnesses.push_back({id.first, id.second, std::move(snapshot)});
  }
  return witnesses;
}

}  // namespace rdmashim::diagnose
