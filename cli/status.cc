#include "broker/status.h"

#include <poll.h>
#include <sys/socket.h>

#include <chrono>
#include <iostream>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "audit/auditor.h"
#include "base/failure.h"
#include "cli/reports.h"
#include "base/printable.h"
#include "policy/values.h"
#include "base/fd_passing.h"
#include "base/json_integer.h"
#include "host/nodes.h"

namespace rdmashim::cli {
namespace {

using broker::Json;

// Any user can make such a socket, so what comes from it is bounded, and checked before it is used.
constexpr auto kPatience = std::chrono::seconds(5);
constexpr size_t kMostBytes = 1 << 17;
constexpr int kMostDepth = 8;

std::set<std::string> SocketNames(const std::string& table) {
  std::set<std::string> names;
  const std::string marker = " @" + std::string(broker::kStatusSocketPrefix);
  for (const absl::string_view line : absl::StrSplit(table, '\n')) {
    if (const size_t at = line.find(marker); at != absl::string_view::npos) {
      names.emplace(line.substr(at + 2));
    }
  }
  return names;
}

std::optional<std::string> ReadAll(int fd) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  std::string text;
  std::array<char, 4096> chunk{};
  while (text.size() < kMostBytes) {
    const auto left =
        duration_cast<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
    pollfd state{.fd = fd, .events = POLLIN, .revents = 0};
    if (left.count() < 0 || poll(&state, 1, static_cast<int>(left.count())) != 1) break;
    const ssize_t size = read(fd, chunk.data(), chunk.size());
    if (size <= 0) return text;
    text.append(chunk.data(), static_cast<size_t>(size));
  }
  return std::nullopt;
}

std::string Text(const Json& object, const char* key) { return Printable(object.at(key)); }
template <typename T = uint64_t>
T Number(const Json& object, const char* key) {
  return sandbox::IntegerIn<T>(object.at(key), key);
}

// Throws if the answer is malformed.
std::string Paragraph(const Json& sandbox) {
  std::vector<std::string> devices;
  for (const Json& device : sandbox.at("devices")) devices.push_back(Printable(device));
  for (const Json& gpu : sandbox.value("gpus", Json::array())) {
    devices.push_back(absl::StrCat("GPU", sandbox::IntegerIn<unsigned>(gpu, "gpus")));
  }
  const std::string file = Text(sandbox, "policy_file");
  std::string text = absl::StrFormat(
      "sandbox %s  user %d  pid %d %s\n  policy   %s (%s, %s)\n  devices  %s\n  processes using "
      "RDMA: %d\n",
      Text(sandbox, "sandbox"), Number(sandbox, "uid"), Number<pid_t>(sandbox, "pid"),
      Text(sandbox, "program"), file.empty() ? "default" : file, Text(sandbox, "mode"),
      Text(sandbox, "policy"), devices.empty() ? "none" : absl::StrJoin(devices, ", "),
      Number(sandbox, "rdma_processes"));
  for (const auto& [name, use] : sandbox.at("limits").items()) {
    const auto show = [&, size = name == "pinned_memory"](const char* key, const Json& of) {
      return size ? policy::FormatSize(Number(of, key)) : absl::StrCat(Number(of, key));
    };
    absl::StrAppendFormat(&text, "  %-14s %s of %s\n", Printable(name), show("used", use),
                          show("limit", use));
  }
  for (const auto& [rule, count] : sandbox.at("refusals").items()) {
    absl::StrAppendFormat(&text, "  refusals under %s: %d\n", Printable(rule),
                          sandbox::IntegerIn<uint64_t>(count, "refusals"));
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

// Nothing if it has just ended, or is another user's.
std::optional<Json> Ask(const std::string& name) {
  const UniqueFd link = broker::StatusSocket(name, broker::SocketEnd::kConnected);
  const ucred peer = sandbox::PeerOf(link.get());
  if (!link || (geteuid() != 0 && peer.uid != geteuid())) return std::nullopt;
  const std::optional<std::string> answer = ReadAll(link.get());
  if (answer == "") return std::nullopt;
  try {
    Json sandbox = Json::parse(answer.value_or(""), [](int depth, Json::parse_event_t, Json&) {
      return depth < kMostDepth;
    });
    // These are the kernel's word.
    sandbox["sandbox"] = name.substr(broker::kStatusSocketPrefix.size());
    sandbox["uid"] = peer.uid;
    sandbox["broker_pid"] = peer.pid;
    std::ignore = Paragraph(sandbox);
    return sandbox;
  } catch (const Json::exception&) {
    broker::Log(protocol::LogLevel::kWarn,
                absl::StrCat("no proper answer from the broker with pid ", peer.pid,
                             "; it may be stopped"));
    return std::nullopt;
  }
}

std::string Label(const char* name, const std::string& value) {
  return absl::StrCat(
      name, "=\"", absl::StrReplaceAll(Printable(value), {{"\\", "\\\\"}, {"\"", "\\\""}}), "\"");
}

void PrintMetrics(const Json& sandboxes) {
  struct Metric {
    const char* name;
    const char* type;
    const char* help;
    std::string samples{};

    void Add(const std::string& labels, uint64_t value) {
      absl::StrAppend(&samples, name, labels, " ", value, "\n");
    }
  };
  std::array<Metric, 6> metrics = {{
      {"rdmashim_sandboxes", "gauge", "Live sandboxes."},
      {"rdmashim_processes", "gauge", "Processes of a sandbox that use RDMA."},
      {"rdmashim_used", "gauge", "Use of a limited resource; pinned_memory is in bytes."},
      {"rdmashim_limit", "gauge", "The limit on a resource."},
      {"rdmashim_refusals_total", "counter",
       "Commands refused, or in audit mode that would have been."},
      {"rdmashim_audit_records_lost_total", "counter", "Audit records that could not be written."},
  }};
  auto& [live, processes, used, limit, refusals, lost] = metrics;
  live.Add("", sandboxes.size());
  for (const Json& sandbox : sandboxes) {
    const std::string own = absl::StrCat("{", Label("sandbox", sandbox["sandbox"]), ",",
                                         Label("uid", sandbox["uid"].dump()));
    processes.Add(own + "}", sandbox["rdma_processes"]);
    for (const auto& [name, use] : sandbox["limits"].items()) {
      used.Add(absl::StrCat(own, ",", Label("resource", name), "}"), use["used"]);
      limit.Add(absl::StrCat(own, ",", Label("resource", name), "}"), use["limit"]);
    }
    for (const auto& [rule, count] : sandbox["refusals"].items()) {
      refusals.Add(absl::StrCat(own, ",", Label("rule", rule), "}"), count);
    }
    lost.Add(own + "}", sandbox["audit_records_lost"]);
  }
  for (const Metric& metric : metrics) {
    absl::PrintF("# HELP %s %s\n# TYPE %s %s\n%s", metric.name, metric.help, metric.name,
                 metric.type, metric.samples);
  }
}

}  // namespace

int Status(Output output) {
  const absl::StatusOr<std::string> table = sandbox::ReadProcFile("/proc/net/unix");
  if (!table.ok()) return Fail(table.status());
  Json sandboxes = Json::array();
  for (const std::string& name : SocketNames(*table)) {
    if (std::optional<Json> sandbox = Ask(name)) sandboxes.push_back(*std::move(sandbox));
  }
  if (output == Output::kJson) {
    std::cout << broker::Dump({{"version", 1}, {"sandboxes", sandboxes}}) << "\n";
  } else if (output == Output::kPrometheus) {
    PrintMetrics(sandboxes);
  } else {
    const auto add = [](std::string* out, const Json& sandbox) { *out += Paragraph(sandbox); };
    std::cout << (sandboxes.empty() ? "No live sandboxes.\n"
                                    : absl::StrJoin(sandboxes.begin(), sandboxes.end(), "\n", add));
  }
  return 0;
}

}  // namespace rdmashim::cli
