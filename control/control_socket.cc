#include "control/control_socket.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include "absl/strings/escaping.h"
#include "base/fd_passing.h"
#include "base/json_integer.h"
#include "base/unix_socket.h"

namespace rdmashim::control {
namespace {

constexpr int kControlVersion = 1;
constexpr auto kCommandNames =
    std::to_array<std::string_view>({"status", "traffic", "connections", "apply", "cut"});

UniqueFd AbstractSocket(std::string_view prefix, const std::string& sandbox_id, SocketEnd end) {
  return UnixSocket(SOCK_STREAM | SOCK_NONBLOCK, '\0' + std::string(prefix) + sandbox_id, end);
}

void SendText(const UniqueFd& link, std::string_view text) {
  for (ssize_t sent = 0; !text.empty(); text.remove_prefix(static_cast<size_t>(sent))) {
    sent = send(link.get(), text.data(), text.size(), MSG_NOSIGNAL);
    if (sent <= 0) return;
  }
}

}  // namespace

Servers ListenAs(const std::string& sandbox_id) {
  // The second shows the id to everyone, who could then take the first one's name.
  return {AbstractSocket(kControlSocketPrefix, sandbox_id, SocketEnd::kListening),
          AbstractSocket(kStatusSocketPrefix, sandbox_id, SocketEnd::kListening)};
}

UniqueFd ConnectTo(std::string_view prefix, const std::string& sandbox_id) {
  const auto deadline = std::chrono::steady_clock::now() + kControlPatience;
  while (true) {
    UniqueFd link = AbstractSocket(prefix, sandbox_id, SocketEnd::kConnected);
    if (link) LimitWaits(link);
    // EAGAIN: its queue is full.
    if (link || errno != EAGAIN || std::chrono::steady_clock::now() > deadline) return link;
    usleep(1000);
  }
}

void LimitWaits(const UniqueFd& link) {
  fcntl(link.get(), F_SETFL, 0);
  const timeval patience = {kControlPatience.count(), 0};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(link.get(), SOL_SOCKET, option, &patience, sizeof patience);
  }
}

std::string EncodeRequest(const ControlRequest& request) {
  Json json = {{"version", kControlVersion},
               {"command", kCommandNames[static_cast<size_t>(request.command)]},
               {"interval_ms", request.interval_ms},
               {"peers", request.peers},
               {"dry_run", request.dry_run},
               {"keep", request.keep}};
  // Escaped, as a path need not be UTF-8.
  if (const auto& own = request.own) {
    json["own"] = {absl::CEscape(own->path), absl::CEscape(own->text), absl::CEscape(own->folder)};
  }
  return Dump(json);
}

void SendRequest(const UniqueFd& link, const std::string& encoded, int proof) {
  if (SendWithFd(link.get(), "", 1, proof)) SendText(link, encoded);
  shutdown(link.get(), SHUT_WR);
}

std::optional<ControlRequest> ReceiveRequest(const UniqueFd& link, UniqueFd& proof) try {
  constexpr size_t kMostBytes = 6 << 20;  // a policy of a mebibyte, escaped twice
  char byte = 0;
  std::string text;
  if (!ReceiveWithFd(link.get(), &byte, 1, proof) ||
      !ReadToEnd(link, kControlPatience, kMostBytes, text)) {
    return std::nullopt;
  }
  const Json json = ParseShallow(text);
  const auto* name = std::ranges::find(kCommandNames, json.at("command").get<std::string>());
  if (json.at("version") != kControlVersion || name == kCommandNames.end()) return std::nullopt;
  ControlRequest request = {
      .command = static_cast<ControlRequest::Command>(name - kCommandNames.begin()),
      .interval_ms = std::min(IntegerIn<uint32_t>(json.at("interval_ms"), "interval_ms"),
                              ControlRequest::kLongestIntervalMs),
      .peers = json.at("peers"),
      .dry_run = json.at("dry_run"),
      .keep = json.at("keep")};
  if (!json.contains("own")) return request;
  policy::OwnPolicy& own = request.own.emplace();
  size_t next = 0;
  for (std::string* field : {&own.path, &own.text, &own.folder}) {
    if (!absl::CUnescape(json["own"].at(next++).get<std::string>(), field)) return std::nullopt;
  }
  return request;
} catch (const Json::exception&) {
  return std::nullopt;
}

bool SendConfirmation(const UniqueFd& link) { return send(link.get(), " ", 1, MSG_NOSIGNAL) == 1; }

void SendAnswer(const UniqueFd& link, const absl::StatusOr<Json>& answer) {
  SendText(link,
           answer.ok() ? Dump(*answer) : Dump({{"error", std::string(answer.status().message())}}));
}

bool ReadToEnd(const UniqueFd& link, std::chrono::milliseconds patience, size_t most,
               std::string& text) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  std::vector<char> chunk(size_t{1} << 16);
  while (text.size() <= most) {
    const auto left =
        duration_cast<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
    pollfd state = {link.get(), POLLIN, 0};
    const int ready = left.count() < 0 ? 0 : poll(&state, 1, static_cast<int>(left.count()));
    if (ready < 0 && errno == EINTR) continue;
    if (ready != 1) break;
    const ssize_t size = read(link.get(), chunk.data(), chunk.size());
    if (size <= 0) return true;
    text.append(chunk.data(), static_cast<size_t>(size));
  }
  return false;
}

}  // namespace rdmashim::control
