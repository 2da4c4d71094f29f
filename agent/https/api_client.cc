#include "agent/https/api_client.h"

#include <httplib.h>

#include <csignal>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "agent/leases/async_api.h"
#include "agent/leases/pacing.h"
#include "base/files.h"

namespace rdmashim::agent {
namespace {

using nlohmann::json;

// Only the API server's own word may count, and not a proxy's status.
constexpr auto kReasons = std::to_array<std::pair<const char*, absl::StatusCode>>({
    {"NotFound", absl::StatusCode::kNotFound},
    {"Forbidden", absl::StatusCode::kPermissionDenied},
    {"AlreadyExists", absl::StatusCode::kAlreadyExists},
    {"Conflict", absl::StatusCode::kAborted},
    {"Expired", absl::StatusCode::kOutOfRange},
    {"TooManyRequests", absl::StatusCode::kResourceExhausted},
});

absl::Status RefusalOf(const httplib::Request& request, int status, const json& answer) {
  std::string message = TextAt(answer, {"message"});
  if (message.empty()) {
    message = absl::StrCat("the API server answered ", request.method, " ", request.path, " with ",
                           status);
  }
  for (const auto& [reason, code] : kReasons) {
    if (TextAt(answer, {"reason"}) == reason) return {code, message};
  }
  return status == 429 ? absl::ResourceExhaustedError(message) : absl::UnavailableError(message);
}

absl::Status NoAnswer(const std::string& host, httplib::Error error) {
  return absl::UnavailableError(
      absl::StrCat("no answer from the API server at ", host, ": ", httplib::to_string(error)));
}

// Returns whether the server has asked for a pause.
bool PauseIfAsked(const httplib::Response& response) {
  int seconds = 0;
  if (response.status != 429) return false;
  if (!absl::SimpleAtoi(response.get_header_value("Retry-After"), &seconds)) seconds = 1;
  absl::SleepFor(absl::Seconds(std::clamp(seconds, 0, 30)));
  return true;
}

// The kubelet replaces the token from time to time, so it is read for each request.
httplib::Request RequestFor(const std::string& account, const std::string& method,
                            const std::string& path) {
  const std::string token = ReadWholeFile(account + "/token").value_or("");
  httplib::Request request;
  request.method = method;
  request.path = path;
  request.set_header("Authorization", absl::StrCat("Bearer ", absl::StripAsciiWhitespace(token)));
  request.set_header("Accept", "application/json");
  request.set_header("User-Agent", "rdmashim-agent");
  return request;
}

// The kernel ends the connection once the other end has not been heard for that long.
void LimitSilence(int socket, absl::Duration longest) {
  const auto set = [&](int level, int option, int64_t value) {
    const int narrow = static_cast<int>(value);
    setsockopt(socket, level, option, &narrow, sizeof(narrow));
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, absl::ToInt64Seconds(longest / 3));
  set(IPPROTO_TCP, TCP_KEEPINTVL, 1);
  // It is looked at only as each probe is due.
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, absl::ToInt64Milliseconds(longest) - 500);
}

}  // namespace

void ApiClient::Stopper::Stop() {
  const std::scoped_lock lock(mutex_);
  is_stopped_ = true;
  if (socket_) shutdown(socket_.get(), SHUT_RDWR);
}

// A copy, as the stream closes its own without a lock. Returns whether the stream may go on.
bool ApiClient::Stopper::Hold(int socket) {
  const std::scoped_lock lock(mutex_);
  if (socket >= 0) socket_ = UniqueFd(fcntl(socket, F_DUPFD_CLOEXEC, 0));
  return !is_stopped_;
}

ApiClient::ApiClient(std::string host, int port, std::string account)
    : host_(std::move(host)), port_(port), account_(std::move(account)) {
  std::ignore = signal(SIGPIPE, SIG_IGN);  // OpenSSL writes without MSG_NOSIGNAL
}

ApiClient::~ApiClient() = default;

ApiClient::Connection ApiClient::Connect(int read_seconds) const {
  auto client = std::make_unique<httplib::SSLClient>(host_, port_);
  client->set_ca_cert_path(account_ + "/ca.crt");
  client->enable_server_certificate_verification(true);
  client->set_connection_timeout(10);
  client->set_read_timeout(read_seconds);
  client->set_tcp_nodelay(true);
  client->set_socket_options([](int socket) { LimitSilence(socket, absl::Seconds(9)); });
  return client;
}

ApiClient::Connection ApiClient::TakeIdle() {
  const std::scoped_lock lock(mutex_);
  // The API server closes one after 90 s.
  std::erase_if(idle_, [](const auto& one) { return absl::Now() - one.second > absl::Minutes(1); });
  if (idle_.empty()) return nullptr;
  Connection client = std::move(idle_.back().first);
  idle_.pop_back();
  return client;
}

absl::StatusOr<json> ApiClient::Call(const std::string& method, const std::string& path,
                                     const json& body) {
  constexpr int kMostPauses = 2;
  Connection client = TakeIdle();
  bool is_used = client != nullptr;
  for (int pauses = 0;;) {
    if (!client) (client = Connect(60))->set_keep_alive(true);
    httplib::Request request = RequestFor(account_, method, path);
    if (!body.is_null()) {
      request.body = body.dump(-1, ' ', true, json::error_handler_t::replace);
      request.set_header("Content-Type",
                         method == "PATCH" ? "application/merge-patch+json" : "application/json");
    }
    const absl::Time began = absl::Now();
    const httplib::Result result = client->send(request);
    if (!result) {
      // One that fails at once had been closed while it was idle.
      if (!std::exchange(is_used, false) || absl::Now() - began > absl::Seconds(1))
        return NoAnswer(host_, result.error());
      client.reset();
      continue;
    }
    is_used = true;
    if (pauses++ < kMostPauses && PauseIfAsked(*result)) continue;
    {
      const std::scoped_lock lock(mutex_);
      idle_.emplace_back(std::move(client), absl::Now());
    }
    json answer = json::parse(result->body, nullptr, false);
    if (result->status / 100 == 2 && answer.is_object()) return answer;
    return RefusalOf(request, result->status, answer);
  }
}

absl::Status ApiClient::Stream(const std::string& path, Stopper& stopper,
                               const std::function<void()>& opened,
                               const std::function<void(json event)>& take) {
  constexpr int kLongestWatchSeconds = 610;
  constexpr size_t kLongestEvent = 8 << 20;  // etcd takes objects of 1.5 MiB
  const Connection client = Connect(kLongestWatchSeconds);
  client->set_socket_options([&](int socket) {
    LimitSilence(socket, kLongestSilence);
    stopper.Hold(socket);
  });
  httplib::Request request = RequestFor(account_, "GET", path);
  int status = 0;
  std::string text;  // the start of a line, or a refusal
  request.response_handler = [&](const httplib::Response& response) {
    status = response.status;
    if (status == 200) opened();
    return stopper.Hold(-1);
  };
  request.content_receiver = [&](const char* bytes, size_t size, uint64_t /*at*/,
                                 uint64_t /*all*/) {
    size_t from = text.size();
    text.append(bytes, size);
    for (size_t end = 0; status == 200 && (end = text.find('\n', from)) != text.npos; from = 0) {
      take(json::parse(std::string_view(text).substr(0, end), nullptr, false));
      text.erase(0, end + 1);
    }
    return text.size() <= kLongestEvent;
  };
  const httplib::Result result = client->send(request);
  if (!result) return NoAnswer(host_, result.error());
  if (status == 200) return absl::OkStatus();
  PauseIfAsked(*result);
  return RefusalOf(request, status, json::parse(text, nullptr, false));
}

void ApiClient::Watch(const std::string& collection, const std::string& name,
                      const std::function<void()>& changed) {
  const std::string path = absl::StrCat(collection, "?fieldSelector=metadata.name=", name);
  for (int failures = 0;; absl::SleepFor(UpTo(absl::Seconds(1 << failures)))) {
    const absl::StatusOr<json> list = Get(path);
    bool has_opened = false;
    if (list.ok()) {
      changed();
      Stopper stopper;
      Stream(
          absl::StrCat(path,
                       "&watch=1&timeoutSeconds=", absl::ToInt64Seconds(UpTo(absl::Seconds(590))),
                       "&resourceVersion=", TextAt(*list, {"metadata", "resourceVersion"})),
          stopper, [&] { has_opened = true; }, [&](const json& /*event*/) { stopper.Stop(); })
          .IgnoreError();
    }
    failures = has_opened ? 0 : std::min(failures + 1, 5);
  }
}

}  // namespace rdmashim::agent
