#include "audit/summary.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "policy/learner.h"
#include "policy/types.h"

namespace rdmashim::audit {
namespace {

using policy::Key;

// Deals the entries of a record's lists out to parts that each fit in one message of syslog.
class PartWriter {
 public:
  explicit PartWriter(Json head) : head_(std::move(head)) {
    head_["part"] = head_["parts"] = UINT32_MAX;  // as wide as they can get
    head_["needs"] = Json::array();
    Begin();
  }

  // Only for the first part, and before any entry.
  void Set(const char* field, Json value) {
    parts_[0][field] = std::move(value);
    bytes_ = Dump(parts_[0]).size();
  }

  void Add(const char* list, Json entry) {
    const size_t bytes = Dump(entry).size() + 1;
    const size_t opening = strlen(list) + strlen(R"(,"":[])");
    const bool is_open = parts_.back().contains(list);
    if (bytes_ + bytes + (is_open ? 0 : opening) > Summary::kLongestPart) Begin();
    bytes_ += bytes + (parts_.back().contains(list) ? 0 : opening);
    parts_.back()[list].push_back(std::move(entry));
  }

  std::vector<std::string> Finish() && {
    std::vector<std::string> texts;
    for (Json& part : parts_) {
      part["part"] = texts.size() + 1;
      part["parts"] = parts_.size();
      texts.push_back(Dump(std::exchange(part, nullptr)));
    }
    return texts;
  }

 private:
  void Begin() { bytes_ = Dump(parts_.emplace_back(head_)).size(); }

  Json head_;
  std::vector<Json> parts_;
  size_t bytes_ = 0;  // of the last part
};

}  // namespace

Json NeedToJson(const policy::Need& need) {
  Json json = {{"key", policy::NameOf(need.key)}, {"value", policy::ValueOf(need)}};
  if (!need.pci_address.empty()) json["pci_address"] = need.pci_address;
  if (need.key == Key::kGpuDevices && !need.device.empty()) json["uuid"] = need.device;
  if (need.self) json["self"] = true;
  if (need.job) json["job"] = true;
  if (!need.names.empty())
    json["named"] =
        absl::StrJoin(absl::StrSplit(std::string(need.names), '\n', absl::SkipEmpty()), ";");
  if (need.probe) json["probe"] = true;
  return json;
}

bool IsAmongJobPeers(const policy::Need& need, const policy::Value& job_peers) {
  return need.job || (need.key == Key::kPeers && policy::TypeOf(need.key).allows(job_peers, need));
}

Summary::Distinct Summary::Distinct::Of(const policy::Need& need) {
  // Apart from a device's, only a DEVX command's needs are put to some of the layers alone.
  const bool firmware =
      need.refused_by && need.key != Key::kDevices && policy::RowOf(need.key).table() == "rdma";
  return {need.key,  need.value, need.address, std::string(need.device),
          need.self, need.job,   firmware,     std::string(need.names)};
}

policy::Need Summary::NeedOf(const Distinct& distinct, const Use& use) {
  return {.key = distinct.key,
          .value = distinct.value,
          .address = distinct.address,
          .device = distinct.device,
          .pci_address = use.pci_address,
          .self = distinct.self,
          .job = distinct.job,
          .probe = use.commands == 0,
          .names = distinct.names};
}

void Summary::Note(Distinct distinct, uint64_t commands, std::string_view pci_address) {
  auto found = needs_.find(distinct);
  if (found == needs_.end()) {
    uint32_t& values = values_[static_cast<size_t>(distinct.key)];
    if (values == (distinct.key == Key::kPeers ? kMostPeers : kMostValues)) {
      if (commands != 0) left_out_[{distinct.key, distinct.job}] += commands;
      changes_ += commands;
      return;
    }
    ++values;
    ++changes_;
    found = needs_.emplace(std::move(distinct), Use()).first;
  }
  Use& use = found->second;
  if (use.commands == 0 && commands != 0) ++changes_;
  use.commands += commands;
  if (use.pci_address.empty()) use.pci_address = pci_address;
}

void Summary::Raise(size_t key, Peak peak) {
  Peak& known = peaks_[key];
  if (peak.level > known.level || peak.by_verbs > known.by_verbs) ++changes_;
  known = {std::max(known.level, peak.level), std::max(known.by_verbs, peak.by_verbs)};
}

void Summary::Add(std::span<const policy::Need> needs, const policy::Value& job_peers) {
  const bool by_devx = std::ranges::any_of(
      needs, [](const policy::Need& need) { return need.key == Key::kDevx && !need.probe; });
  for (const policy::Need& need : needs) {
    const policy::KeyRow& row = policy::RowOf(need.key);
    if (row.IsLimit() && !need.probe) {
      Raise(static_cast<size_t>(need.key), {need.value, by_devx ? 0 : need.value});
    } else if (!row.IsLimit() && !row.IsFixed()) {
      Distinct distinct = Distinct::Of(need);
      distinct.job = IsAmongJobPeers(need, job_peers);
      Note(std::move(distinct), need.probe ? 0 : 1, need.pci_address);
    }
  }
}

void Summary::Withdraw(const policy::Need& need) {
  Distinct distinct = Distinct::Of(need);
  for (const bool firmware : {false, true}) {
    distinct.firmware = firmware;
    const auto found = needs_.find(distinct);
    if (found == needs_.end() || found->second.commands == 0) continue;
    if (--found->second.commands == 0) ++changes_;
    return;
  }
}

void Summary::CountRefusals(Key rule, policy::Outcome verdict, uint64_t count) {
  refusals_[{rule, verdict}] += count;
  ++changes_;
}

void Summary::Merge(const Summary& other) {
  for (const auto& [distinct, use] : other.needs_) Note(distinct, use.commands, use.pci_address);
  for (size_t key = 0; key < peaks_.size(); ++key) Raise(key, other.peaks_[key]);
  for (const auto& [kind, commands] : other.left_out_) left_out_[kind] += commands;
  for (const auto& [kind, count] : other.refusals_) refusals_[kind] += count;
  changes_ += other.left_out_.size() + other.refusals_.size();
}

std::vector<std::string> Summary::Parts(const Json& head,
                                        const std::vector<std::string>& accept) const {
  PartWriter writer(head);
  Json peaks = Json::object();
  Json by_verbs = Json::object();
  for (const policy::KeyRow& row : policy::kKeys) {
    if (!row.IsLimit()) continue;
    const Peak& peak = peaks_[static_cast<size_t>(row.key)];
    peaks[policy::NameOf(row.key)] = peak.level;
    if (peak.by_verbs != peak.level) by_verbs[policy::NameOf(row.key)] = peak.by_verbs;
  }
  writer.Set("peaks", std::move(peaks));
  if (!by_verbs.empty()) writer.Set("peaks_by_verbs", std::move(by_verbs));
  writer.Set("refusals", Json::array());
  for (const auto& [kind, count] : refusals_) {
    writer.Add("refusals", {{"rule", policy::NameOf(kind.first)},
                            {"verdict", kVerdicts[static_cast<size_t>(kind.second)]},
                            {"count", count}});
  }
  for (const auto& [kind, commands] : left_out_) {
    Json entry = {{"key", policy::NameOf(kind.first)}, {"count", commands}};
    if (kind.second) entry["job"] = true;
    writer.Add("left_out", std::move(entry));
  }
  for (const std::string& word : accept) writer.Add("accept", word);
  for (const auto& [distinct, use] : needs_) {
    Json entry = NeedToJson(NeedOf(distinct, use));
    if (distinct.firmware) entry["firmware"] = true;
    writer.Add("needs", std::move(entry));
  }
  return std::move(writer).Finish();
}

std::string Summary::Policy() const {
  policy::Learner learner;
  for (const auto& [distinct, use] : needs_) learner.Add(NeedOf(distinct, use));
  for (const policy::KeyRow& row : policy::kKeys) {
    if (row.IsLimit())
      learner.Add({.key = row.key, .value = peaks_[static_cast<size_t>(row.key)].level});
  }
  std::string text;
  for (const auto& [kind, commands] : left_out_) {
    absl::StrAppend(&text, "# ", policy::NameOf(kind.first),
                    " is too long to be learnt whole, and ", commands,
                    " commands needed more. Widen it.\n");
  }
  return text + learner.Write();
}

}  // namespace rdmashim::audit
