#include "control/status_report.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/json_integer.h"
#include "base/printable.h"
#include "control/connection.h"
#include "policy/values.h"

namespace rdmashim::control {
namespace {

std::string Text(const Json& object, const char* key) { return Printable(object.at(key)); }
template <typename T = uint64_t>
T Number(const Json& object, const char* key) {
  return IntegerIn<T>(object.at(key), key);
}

std::string Label(const char* name, const std::string& value) {
  return absl::StrCat(
      name, "=\"", absl::StrReplaceAll(Printable(value), {{"\\", "\\\\"}, {"\"", "\\\""}}), "\"");
}

// With its line feed; empty if it has no owner.
std::string OwnerLine(const Json& sandbox) {
  const std::string owner = OwnerText(sandbox);
  return owner.empty() ? "" : absl::StrCat("  owner    ", owner, "\n");
}

std::string OwnerLabels(const Json& sandbox) {
  std::string labels;
  for (const char* field : kOwnerFields) {
    if (sandbox.contains(field)) absl::StrAppend(&labels, ",", Label(field, sandbox[field]));
  }
  return labels;
}

// A broker of an earlier release gives only what has a limit.
Json UseOf(const Json& sandbox) {
  Json used = sandbox.value("used", Json::object());
  for (const auto& [name, use] : sandbox.at("limits").items()) used[name] = use.at("used");
  return used;
}

std::string ChangeLines(const Json& sandbox) {
  std::string text;
  for (const Json& change : sandbox.value("changes", Json::array())) {
    std::vector<std::string> words = {Text(change, "event")};
    for (const Json& peer : change.value("peers", Json::array())) words.push_back(Printable(peer));
    absl::StrAppendFormat(&text, "  %s %s by user %d\n", Text(change, "time"),
                          absl::StrJoin(words, " "), Number(change, "uid"));
  }
  return text;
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

void CheckStatus(const Json& sandbox) {
  std::ignore = StatusText(sandbox);
  if (sandbox.contains("cost_us")) std::ignore = Number(sandbox, "cost_us");
  if (!sandbox.contains("traffic")) return;
  const Json& traffic = sandbox["traffic"];
  std::ignore = Traffic::FromJson(traffic);
  for (const char* state : kQpStateNames) std::ignore = Number(traffic.at("states"), state);
  for (const Json& peer : traffic.at("peers").get_ref<const Json::array_t&>()) {
    std::ignore = Traffic::FromJson(peer);
    std::ignore = Text(peer, "peer");
  }
}

std::string OwnerText(const Json& sandbox) {
  std::vector<std::string> parts;
  for (const char* field : kOwnerFields) {
    if (sandbox.contains(field)) parts.push_back(absl::StrCat(field, " ", Text(sandbox, field)));
  }
  return absl::StrJoin(parts, ", ");
}

std::vector<std::pair<std::string, std::string>> UseTexts(const Json& sandbox) {
  std::vector<std::pair<std::string, std::string>> texts;
  const Json used = UseOf(sandbox);
  for (const auto& [name, count] : used.items()) {
    const auto show = [size = name == "pinned_memory"](uint64_t number) {
      return size ? policy::FormatSize(number) : absl::StrCat(number);
    };
    const Json& limits = sandbox.at("limits");
    const auto number = IntegerIn<uint64_t>(count, "used");
    if (number == 0 && !limits.contains(name)) continue;
    texts.emplace_back(
        Printable(name),
        show(number) + (limits.contains(name) ? " of " + show(Number(limits[name], "limit")) : ""));
  }
  return texts;
}

std::vector<std::string> RecentRefusalTexts(const Json& sandbox) {
  std::vector<std::string> texts;
  for (const Json& record : sandbox.at("recent_refusals")) {
    texts.push_back(absl::StrFormat("%s pid %d %s: %s", Text(record, "time"),
                                    Number<pid_t>(record, "pid"), Text(record, "command"),
                                    Text(record, "reason")));
  }
  return texts;
}

Json LayersToJson(const policy::Layers& layers) {
  constexpr auto kKinds = std::to_array({"cut", "ceiling", "tenant", "job", "further", "options"});
  Json list = Json::array();
  for (const policy::Layer& layer : layers.all()) {
    list.push_back({{"kind", kKinds[static_cast<size_t>(layer.kind)]},
                    {"file", layer.path},
                    {"policy", layer.path.empty() ? "" : absl::StrFormat("%016x", layer.hash)},
                    {"mode", layer.policy.enforce() ? "enforce" : "audit"}});
  }
  return list;
}

std::string StatusText(const Json& sandbox) {
  std::vector<std::string> devices;
  for (const Json& device : sandbox.at("devices")) devices.push_back(Printable(device));
  for (const Json& gpu : sandbox.value("gpus", Json::array())) {
    devices.push_back(absl::StrCat("GPU", IntegerIn<unsigned>(gpu, "gpus")));
  }
  const std::string file = Text(sandbox, "policy_file");
  std::string text = absl::StrFormat(
      "sandbox %s  user %d  pid %d %s\n%s  policy   %s (%s, %s)\n  devices  %s\n  processes using "
      "RDMA: %d\n",
      Text(sandbox, "sandbox"), Number(sandbox, "uid"), Number<pid_t>(sandbox, "pid"),
      Text(sandbox, "program"), OwnerLine(sandbox), file.empty() ? "default" : file,
      Text(sandbox, "mode"), Text(sandbox, "policy"),
      devices.empty() ? "none" : absl::StrJoin(devices, ", "), Number(sandbox, "rdma_processes"));
  for (const Json& layer : sandbox.value("layers", Json::array())) {
    if (layer.value("kind", "") == "cut") text += "  under    a cut, until the next apply\n";
    if (Text(layer, "file").empty() || Text(layer, "file") == file) continue;
    absl::StrAppendFormat(&text, "  under    %s (%s)\n", Text(layer, "file"), Text(layer, "mode"));
  }
  for (const auto& [name, use] : UseTexts(sandbox))
    absl::StrAppendFormat(&text, "  %-14s %s\n", name, use);
  text += ChangeLines(sandbox);
  for (const auto& [rule, count] : sandbox.at("refusals").items()) {
    absl::StrAppendFormat(&text, "  refusals under %s: %d\n", Printable(rule),
                          IntegerIn<uint64_t>(count, "refusals"));
  }
  for (const std::string& line : RecentRefusalTexts(sandbox))
    absl::StrAppend(&text, "  ", line, "\n");
  if (const uint64_t lost = Number(sandbox, "audit_records_lost"); lost != 0) {
    absl::StrAppendFormat(&text, "  audit records lost: %d\n", lost);
  }
  return text;
}

std::string DeadSandboxText(const Json& sandbox) {
  return absl::StrCat("sandbox ", Text(sandbox, "sandbox"), "  its broker has died\n",
                      OwnerLine(sandbox),
                      "  it is still confined, and has no devices until it is started again\n");
}

std::string StatusMetrics(const Json& sandboxes, const Json& dead) {
  std::array<Metric, 11> metrics = {{
      {"rdmashim_sandboxes", "gauge", "Live sandboxes."},
      {"rdmashim_processes", "gauge", "Processes of a sandbox that use RDMA."},
      {"rdmashim_used", "gauge", "Use of a resource; pinned_memory is in bytes."},
      {"rdmashim_limit", "gauge", "The limit on a resource."},
      {"rdmashim_refusals_total", "counter",
       "Commands refused, or in audit mode that would have been."},
      {"rdmashim_audit_records_lost_total", "counter", "Audit records that could not be written."},
      {"rdmashim_broker_dead", "gauge", "1 for a job or a container whose broker has died."},
      {"rdmashim_connections", "gauge", "QPs of a sandbox, by state."},
      {"rdmashim_sent_packets_per_second", "gauge", "Packets that its connected QPs send."},
      {"rdmashim_received_packets_per_second", "gauge", "Packets that its connected QPs receive."},
      {"rdmashim_stalled_connections", "gauge",
       "QPs that have carried packets, and now carry none."},
  }};
  auto& [live, processes, used, limit, refusals, lost, died, connections, sent, received, stalled] =
      metrics;
  for (const Json& sandbox : dead) {
    died.Add(absl::StrCat("{", Label("sandbox", sandbox["sandbox"]), OwnerLabels(sandbox), "}"), 1);
  }
  live.Add("", sandboxes.size());
  for (const Json& sandbox : sandboxes) {
    const std::string own = absl::StrCat("{", Label("sandbox", sandbox["sandbox"]), ",",
                                         Label("uid", sandbox["uid"].dump()), OwnerLabels(sandbox));
    processes.Add(own + "}", sandbox["rdma_processes"]);
    const Json counts = UseOf(sandbox);
    for (const auto& [name, count] : counts.items()) {
      used.Add(absl::StrCat(own, ",", Label("resource", name), "}"), count);
    }
    for (const auto& [name, use] : sandbox["limits"].items()) {
      limit.Add(absl::StrCat(own, ",", Label("resource", name), "}"), use["limit"]);
    }
    for (const auto& [rule, count] : sandbox["refusals"].items()) {
      refusals.Add(absl::StrCat(own, ",", Label("rule", rule), "}"), count);
    }
    lost.Add(own + "}", Number(sandbox, "audit_records_lost"));
    if (!sandbox.contains("traffic")) continue;
    for (const char* state : kQpStateNames) {
      connections.Add(absl::StrCat(own, ",", Label("state", state), "}"),
                      Number(sandbox["traffic"]["states"], state));
    }
    const Traffic traffic = Traffic::FromJson(sandbox["traffic"]);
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

}  // namespace rdmashim::control
