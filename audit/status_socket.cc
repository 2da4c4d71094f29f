#include "audit/status_socket.h"

#include <poll.h>
#include <sys/socket.h>

#include <chrono>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "audit/status_report.h"
#include "base/fd_passing.h"
#include "base/files.h"
#include "base/log.h"

namespace rdmashim::audit {
namespace {

// Any user can make such a socket, so what comes from it is bounded, and checked before it is used.
constexpr auto kTimeout = std::chrono::seconds(5);
constexpr size_t kMostBytes = 1 << 17;
constexpr int kMostDepth = 8;

std::set<std::string> SocketNames(const std::string& table) {
  std::set<std::string> names;
  const std::string marker = " @" + std::string(kStatusSocketPrefix);
  for (const absl::string_view line : absl::StrSplit(table, '\n')) {
    if (const size_t at = line.find(marker); at != absl::string_view::npos) {
      names.emplace(line.substr(at + 2));
    }
  }
  return names;
}

std::optional<std::string> ReadAll(int fd) {
  const auto deadline = std::chrono::steady_clock::now() + kTimeout;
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

// Nothing if it has just ended, or is another user's.
std::optional<Json> Ask(const std::string& name) {
  const UniqueFd link = StatusSocket(name, SocketEnd::kConnected);
  const ucred peer = PeerOf(link.get());
  if (!link || (geteuid() != 0 && peer.uid != geteuid() && peer.uid != 0)) return std::nullopt;
  const std::optional<std::string> answer = ReadAll(link.get());
  if (answer == "") return std::nullopt;
  try {
    Json sandbox = Json::parse(answer.value_or(""), [](int depth, Json::parse_event_t, Json&) {
      return depth < kMostDepth;
    });
    // From the kernel, as the answer could lie about them.
    sandbox["sandbox"] = name.substr(kStatusSocketPrefix.size());
    sandbox["uid"] = peer.uid;
    sandbox["broker_pid"] = peer.pid;
    // Only an engine can say whose it is, and its brokers are root's.
    for (const char* field : kOwnerFields) {
      if (peer.uid != 0) sandbox.erase(field);
    }
    std::ignore = StatusText(sandbox);
    return sandbox;
  } catch (const Json::exception&) {
    Log(LogLevel::kWarn, absl::StrCat("no proper answer from the broker with pid ", peer.pid,
                                      "; it may be stopped"));
    return std::nullopt;
  }
}

}  // namespace

UniqueFd StatusSocket(std::string_view name, SocketEnd end) {
  return UnixSocket(SOCK_STREAM | SOCK_NONBLOCK, '\0' + std::string(name), end);
}

UniqueFd ListenForStatus(const std::string& sandbox_id) {
  return StatusSocket(std::string(kStatusSocketPrefix) + sandbox_id, SocketEnd::kListening);
}

absl::StatusOr<Json> AskBrokers() {
  const absl::StatusOr<std::string> table = ReadWholeFile("/proc/net/unix");
  if (!table.ok()) return table.status();
  Json sandboxes = Json::array();
  for (const std::string& name : SocketNames(*table)) {
    if (std::optional<Json> sandbox = Ask(name)) sandboxes.push_back(*std::move(sandbox));
  }
  return sandboxes;
}

}  // namespace rdmashim::audit
