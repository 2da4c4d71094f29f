#include "audit/status_report.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/json_integer.h"
#include "base/printable.h"
#include "policy/values.h"

namespace rdmashim::audit {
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
  std::vector<std::string> parts;
  for (const char* field : kOwnerFields) {
    if (sandbox.contains(field)) parts.push_back(absl::StrCat(field, " ", Text(sandbox, field)));
  }
  return parts.empty() ? "" : absl::StrCat("  owner    ", absl::StrJoin(parts, ", "), "\n");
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

std::string UseLines(const Json& sandbox) {
  std::string text;
  const Json used = UseOf(sandbox);
  for (const auto& [name, count] : used.items()) {
    const auto show = [size = name == "pinned_memory"](uint64_t number) {
      return size ? policy::FormatSize(number) : absl::StrCat(number);
    };
    const Json& limits = sandbox.at("limits");
    const auto number = IntegerIn<uint64_t>(count, "used");
    if (number == 0 && !limits.contains(name)) continue;
    absl::StrAppendFormat(
        &text, "  %-14s %s%s\n", Printable(name), show(number),
        limits.contains(name) ? " of " + show(Number(limits[name], "limit")) : "");
  }
  return text;
}

}  // namespace

Json LayersToJson(const policy::Layers& layers) {
  constexpr auto kKinds = std::to_array({"ceiling", "tenant", "job", "further", "options"});
  Json list = Json::array();
  for (const policy::Layer& layer : layers.all()) {
    list.push_back({{"kind", kKinds[static_cast<size_t>(layer.kind)]},
                    {"file", layer.path},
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
    if (Text(layer, "file").empty() || Text(layer, "file") == file) continue;
    absl::StrAppendFormat(&text, "  under    %s (%s)\n", Text(layer, "file"), Text(layer, "mode"));
  }
  text += UseLines(sandbox);
  for (const auto& [rule, count] : sandbox.at("refusals").items()) {
    absl::StrAppendFormat(&text, "  refusals under %s: %d\n", Printable(rule),
                          IntegerIn<uint64_t>(count, "refusals"));
  }
  for (const Json& record : sandbox.at("recent_refusals")) {
    absl::StrAppendFormat(&text, "  %s pid %d %s: %s\n", Text(record, "time"),
                          Number<pid_t>(record, "pid"), Text(record, "command"),
                          Text(record, "reason"));
  }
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
  struct Metric {
    const char* name;
    const char* type;
    const char* help;
    std::string samples{};

    void Add(const std::string& labels, uint64_t value) {
      absl::StrAppend(&samples, name, labels, " ", value, "\n");
    }
  };
  std::array<Metric, 7> metrics = {{
      {"rdmashim_sandboxes", "gauge", "Live sandboxes."},
      {"rdmashim_processes", "gauge", "Processes of a sandbox that use RDMA."},
      {"rdmashim_used", "gauge", "Use of a resource; pinned_memory is in bytes."},
      {"rdmashim_limit", "gauge", "The limit on a resource."},
      {"rdmashim_refusals_total", "counter",
       "Commands refused, or in audit mode that would have been."},
      {"rdmashim_audit_records_lost_total", "counter", "Audit records that could not be written."},
      {"rdmashim_broker_dead", "gauge", "1 for a job or a container whose broker has died."},
  }};
  auto& [live, processes, used, limit, refusals, lost, died] = metrics;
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
    lost.Add(own + "}", sandbox["audit_records_lost"]);
  }
  std::string text;
  for (const Metric& metric : metrics) {
    absl::StrAppendFormat(&text, "# HELP %s %s\n# TYPE %s %s\n%s", metric.name, metric.help,
                          metric.name, metric.type, metric.samples);
  }
  return text;
}

}  // namespace rdmashim::audit
