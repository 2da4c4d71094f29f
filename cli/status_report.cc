#include "cli/status_report.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/printable.h"
#include "cli/answers.h"
#include "control/label.h"
#include "policy/values.h"

namespace rdmashim::cli {
namespace {

// The registry says whose a sandbox is. A pod's broker adds only which containers run.
Json OwnerOf(const control::Reply& reply) {
  Json owner = reply.entry.owner;
  if (reply.entry.imposed && reply.answer.ok() && !StatusIn(reply).containers.empty())
    owner["container"] = absl::StrJoin(StatusIn(reply).containers, ",");
  return owner;
}

Json OrNull(const std::optional<uint64_t>& value) { return value ? Json(*value) : Json(); }

Json RecordsToJson(const std::vector<control::Status::Record>& records) {
  Json list = Json::array();
  for (const control::Status::Record& record : records) {
    if (Json parsed = ParseShallow(record.json); parsed.is_object())
      list.push_back(std::move(parsed));
  }
  return list;
}

std::string Label(const std::string& name, const std::string& value) {
  return absl::StrCat(
      name, "=\"", absl::StrReplaceAll(Printable(value), {{"\\", "\\\\"}, {"\"", "\\\""}}), "\"");
}

struct Metric {
  const char* name;
  const char* type;
  const char* help;
  std::string samples{};

  // A figure that is not known has no sample.
  void Add(const std::string& labels, const Json& value) {
    if (!value.is_null()) absl::StrAppend(&samples, name, labels, " ", value.dump(), "\n");
  }
};

}  // namespace

std::string OwnerText(const control::Reply& reply) {
  Json owner = OwnerOf(reply);
  owner.erase("node");
  std::vector<std::string> parts;
  for (const auto& [field, value] : owner.items())
    parts.push_back(absl::StrCat(field, " ", Printable(value)));
  return absl::StrJoin(parts, ", ");
}

std::vector<std::pair<std::string, std::string>> UseTexts(const control::Status& status) {
  std::vector<std::pair<std::string, std::string>> texts;
  for (const auto& [resource, used, limit] : status.uses) {
    const auto show = [size = resource == "pinned_memory"](uint64_t number) {
      return size ? policy::FormatSize(number) : absl::StrCat(number);
    };
    if (used != 0 || limit)
      texts.emplace_back(Printable(resource), show(used) + (limit ? " of " + show(*limit) : ""));
  }
  return texts;
}

control::Traffic TrafficOf(const control::Status& status) {
  control::Traffic all;
  for (const auto& [peer, traffic] : status.traffic_by_peer) all.Add(traffic);
  return all;
}

Json ToJson(const control::Traffic& traffic) {
  return {{"connections", traffic.connections},
          {"sent_per_second", OrNull(traffic.sent_per_second)},
          {"received_per_second", OrNull(traffic.received_per_second)},
          {"stalled", traffic.stalled}};
}

std::string StatusText(const control::Reply& reply) {
  std::string text = TitleOf(reply.entry) + "  ";
  const auto line = [&](const auto&... parts) {
    absl::StrAppend(&text, "  ", Printable(absl::StrCat(parts...)), "\n");
  };
  const std::string owner = OwnerText(reply);
  const std::string owner_line = owner.empty() ? "" : absl::StrCat("  owner    ", owner, "\n");
  if (!reply.answer.ok()) {
    absl::StrAppend(&text, reply.dead() ? "its broker has died\n" : "cannot be reached\n",
                    owner_line);
    if (reply.dead())
      line("it is still confined, but cannot be cut; end it with ", reply.entry.remedy);
    return text;
  }
  const control::Status& status = StatusIn(reply);
  absl::StrAppend(&text, "user ", reply.entry.uid, "  pid ", status.pid, " ",
                  Printable(status.program), "\n", owner_line);
  control::Texts devices = status.devices;
  for (const unsigned gpu : status.gpus) devices.push_back(absl::StrCat("GPU", gpu));
  const control::LayerSummary& own = status.policy;
  line("policy   ", own.file.empty() ? "default" : own.file, " (", own.mode, ", ", own.hash, ")");
  line("devices  ", devices.empty() ? "none" : absl::StrJoin(devices, ", "));
  line("processes using RDMA: ", status.rdma_processes);
  for (const control::LayerSummary& layer : status.layers) {
    if (layer.kind == "cut") {
      line("under    a cut, until `rdmashim uncut`", status.cut_reasons.empty() ? "" : ": ",
           absl::StrJoin(status.cut_reasons, "; "));
    }
    if (!layer.file.empty() && layer.file != own.file)
      line("under    ", layer.file, " (", layer.mode, ")");
  }
  for (const auto& [name, use] : UseTexts(status))
    absl::StrAppendFormat(&text, "  %-14s %s\n", name, use);
  for (const control::Status::Record& change : status.changes) {
    const Json record = ParseShallow(change.json);
    const Json asker = record.is_object() ? record.value("asked_by", Json()) : Json();
    line(change.line, asker.is_string() ? ", for " + asker.get<std::string>() : "");
  }
  for (const auto& [rule, count] : status.refusals) line("refusals under ", rule, ": ", count);
  for (const control::Status::Record& refusal : status.recent_refusals) line(refusal.line);
  if (status.audit_records_lost != 0) line("audit records lost: ", status.audit_records_lost);
  return text;
}

Json StatusJson(const control::Reply& reply) {
  const control::Entry& entry = reply.entry;
  Json json = {{"version", 1}, {"sandbox", entry.sandbox}};
  json.update(OwnerOf(reply));
  if (!reply.answer.ok()) {
    json["remedy"] = entry.remedy;
    return json;
  }
  const control::Status& status = StatusIn(reply);
  json.update({{"uid", entry.uid},
               {"pid", status.pid},
               {"program", status.program},
               {"broker_pid", reply.broker},
               {"cgroup", entry.cgroup},
               {"policy_file", status.policy.file},
               {"policy", status.policy.hash},
               {"mode", status.policy.mode},
               {"layers", control::ToJson(status.layers)},
               {"generation", status.generation},
               {"cut_reasons", status.cut_reasons},
               {"changes", RecordsToJson(status.changes)},
               {"devices", status.devices},
               {"gpus", status.gpus},
               {"rdma_processes", status.rdma_processes},
               {"limits", Json::object()},
               {"refusals", status.refusals},
               {"recent_refusals", RecordsToJson(status.recent_refusals)},
               {"audit_records_lost", status.audit_records_lost}});
  for (const auto& [resource, used, limit] : status.uses) {
    json["used"][resource] = used;
    if (limit) json["limits"][resource] = {{"used", used}, {"limit", *limit}};
  }
  return json;
}

std::string StatusMetrics(const std::vector<control::Reply>& replies) {
  std::array<Metric, 12> metrics = {{
      {"rdmashim_sandboxes", "gauge", "Live sandboxes."},
      {"rdmashim_processes", "gauge", "Processes of a sandbox that use RDMA."},
      {"rdmashim_used", "gauge", "Use of a resource; pinned_memory is in bytes."},
      {"rdmashim_limit", "gauge", "The limit on a resource."},
      {"rdmashim_refusals_total", "counter",
       "Commands refused, or in audit mode that would have been."},
      {"rdmashim_audit_records_lost_total", "counter", "Audit records that could not be written."},
      {"rdmashim_broker_dead", "gauge", "1 for a sandbox whose broker has died."},
      {"rdmashim_broker_unreachable", "gauge", "1 for a sandbox whose live broker gave no answer."},
      {"rdmashim_connections", "gauge", "QPs of a sandbox, by state."},
      {"rdmashim_sent_packets_per_second", "gauge", "Packets that its connected QPs send."},
      {"rdmashim_received_packets_per_second", "gauge", "Packets that its connected QPs receive."},
      {"rdmashim_stalled_connections", "gauge",
       "QPs that have carried packets, and now carry none."},
  }};
  auto& [live, processes, used, limits, refusals, lost, died, unreachable, connections, sent,
         received, stalled] = metrics;
  live.Add("", std::ranges::count_if(replies, [](const auto& one) { return one.answer.ok(); }));
  for (const control::Reply& reply : replies) {
    std::string own = "{" + Label("sandbox", reply.entry.sandbox);
    if (reply.answer.ok()) own += "," + Label("uid", absl::StrCat(reply.entry.uid));
    const Json owner = OwnerOf(reply);
    for (const auto& [field, value] : owner.items()) own += "," + Label(field, value);
    const auto with = [&](const char* name, const std::string& value) {
      return absl::StrCat(own, ",", Label(name, value), "}");
    };
    if (!reply.answer.ok()) {
      (reply.dead() ? died : unreachable).Add(own + "}", 1);
      continue;
    }
    control::Status status = StatusIn(reply);
    processes.Add(own + "}", status.rdma_processes);
    for (const control::Status::Use& use : status.uses) {
      used.Add(with("resource", use.resource), use.used);
      limits.Add(with("resource", use.resource), OrNull(use.limit));
    }
    for (const auto& [rule, count] : status.refusals) refusals.Add(with("rule", rule), count);
    lost.Add(own + "}", status.audit_records_lost);
    for (const char* state : control::kQpStateNames)
      connections.Add(with("state", state), status.qps_by_state[state]);
    const control::Traffic traffic = TrafficOf(status);
    sent.Add(own + "}", OrNull(traffic.sent_per_second));
    received.Add(own + "}", OrNull(traffic.received_per_second));
    stalled.Add(own + "}", traffic.stalled);
  }
  std::string text;
  for (const Metric& metric : metrics) {
    absl::StrAppendFormat(&text, "# HELP %s %s\n# TYPE %s %s\n%s", metric.name, metric.help,
                          metric.name, metric.type, metric.samples);
  }
  return text;
}

}  // namespace rdmashim::cli
