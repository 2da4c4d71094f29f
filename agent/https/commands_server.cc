#include "agent/https/commands_server.h"

#include <httplib.h>
#include <openssl/pem.h>

#include <regex>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "agent/https/fair_share.h"
#include "agent/https/listen.h"
#include "agent/relay/turns.h"
#include "base/status_macros.h"

namespace rdmashim::agent {
namespace {

constexpr size_t kCommandThreads = 256;
// More than all the queries that may be under way, so that a change always finds a thread.
constexpr size_t kRequestsOfOneApiServer = 96;
constexpr size_t kQueriesOfOneNamespace = 4;

// How the API server proves itself, and names the user for whom it asks.
struct FrontProxy {
  bool operator==(const FrontProxy&) const = default;

  static absl::StatusOr<FrontProxy> Read(Api& api) {
    ASSIGN_OR_RETURN(
        const nlohmann::json map,
        api.Get("/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication"));
    const nlohmann::json data = map.value("data", nlohmann::json::object());
    const auto list = [&](const char* key) {
      return nlohmann::json::parse(data.value(key, "[]")).get<std::vector<std::string>>();
    };
    FrontProxy proxy = {data.value("requestheader-client-ca-file", ""),
                        list("requestheader-allowed-names"),
                        list("requestheader-username-headers")};
    if (proxy.authorities.empty()) {
      return absl::FailedPreconditionError(
          "the API server has no --requestheader-client-ca-file; configure its aggregation layer, "
          "or set commands.enabled=false");
    }
    if (proxy.names.empty() && proxy.authorities == data.value("client-ca-file", "")) {
      return absl::FailedPreconditionError(
          "any user's certificate would pass for the API server's; give it "
          "--requestheader-allowed-names, or set commands.enabled=false");
    }
    return proxy;
  }

  // From here on, no handshake succeeds without a certificate of these authorities'.
  [[nodiscard]] bool RequireOf(SSL_CTX* context) const {
    const std::unique_ptr<BIO, decltype(&BIO_free)> text(
        BIO_new_mem_buf(authorities.data(), static_cast<int>(authorities.size())), BIO_free);
    int trusted = 0;
    while (X509* const one = PEM_read_bio_X509(text.get(), nullptr, nullptr, nullptr)) {
      trusted += X509_STORE_add_cert(SSL_CTX_get_cert_store(context), one);
      X509_free(one);
    }
    ERR_clear_error();
    X509_STORE_set_flags(SSL_CTX_get_cert_store(context), X509_V_FLAG_PARTIAL_CHAIN);
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_num_tickets(context, 0);
    return trusted != 0;
  }

  [[nodiscard]] bool HasSent(const httplib::Request& request) const {
    const X509* const certificate = SSL_get0_peer_certificate(request.ssl);
    if (certificate == nullptr) return false;
    std::array<char, 256> name{};
    const int size = X509_NAME_get_text_by_NID(X509_get_subject_name(certificate), NID_commonName,
                                               name.data(), name.size());
    return names.empty() ||
           (size > 0 && std::ranges::count(names, std::string(name.data(), size)) != 0);
  }

  [[nodiscard]] std::string UserOf(const httplib::Request& request) const {
    for (const std::string& header : user_headers) {
      if (request.has_header(header)) return request.get_header_value(header);
    }
    return "unknown";
  }

  std::string authorities;
  std::vector<std::string> names;  // any will do if there are none
  std::vector<std::string> user_headers;
};

std::string Discovery() {
  const auto resource = [](const char* name, const char* kind, bool namespaced) {
    return nlohmann::json{{"name", name},
                          {"singularName", ""},
                          {"kind", kind},
                          {"namespaced", namespaced},
                          {"verbs", {"create"}}};
  };
  return nlohmann::json{
      {"kind", "APIResourceList"},
      {"apiVersion", "v1"},
      {"groupVersion", absl::StrCat(relay::kApiGroup, "/v1")},
      {"resources", {resource("queries", "Query", true), resource("changes", "Change", false)}}}
      .dump();
}

// What the API server has allowed the user, which it judges by the path alone.
struct Permit {
  std::string user;
  bool may_change = false;
  std::string space{};  // empty for all
};

relay::Message PerformPosted(const FanOut& fan_out, Turns& turns, const Permit& permit,
                             const httplib::ContentReader& read) {
  // It comes first, as a tenant can send its body slowly.
  const absl::StatusOr<Turns::Turn> turn =
      permit.may_change ? Turns::Turn() : turns.Take(TenantOf(0, permit.space));
  if (!turn.ok()) return relay::FailureOf(turn.status());
  const size_t most = permit.may_change ? relay::kMostChangeBytes : relay::kMostQueryBytes;
  std::string body;
  if (!read([&](const char* data, size_t size) { return body.append(data, size).size() <= most; }))
    return relay::Failure{absl::StrCat("a request must come whole, and in ", most, " bytes")};
  relay::Message request = relay::Decode(body);
  if (std::holds_alternative<relay::Hello>(request)) return request;
  auto* const command = std::get_if<relay::Command>(&request);
  if (command == nullptr) return relay::Failure{relay::AsFailure(request).text};
  if (command->is_change && !permit.may_change)
    return relay::Failure{"a query changes nothing; post it to `changes`"};
  if (!permit.space.empty()) command->scope.space = permit.space;
  return fan_out.Perform({0, "Kubernetes user " + permit.user}, std::move(*command));
}

void AddRoutes(httplib::Server& server, const FrontProxy& proxy, const FanOut& fan_out,
               Turns& turns) {
  server.set_pre_routing_handler([&](const httplib::Request& request, httplib::Response& response) {
    constexpr int kForbidden = 403;
    constexpr int kNotFound = 404;
    // The library would read any other request's body, however large and slow.
    static const std::regex kPosted(
        absl::StrCat(relay::kApiPath, "/(changes|queries|namespaces/[a-z0-9-]{1,63}/queries)"));
    const bool is_routed = request.method == "POST" ? !request.is_multipart_form_data() &&
                                                          std::regex_match(request.path, kPosted)
                                                    : request.method == "GET";
    if (proxy.HasSent(request) && is_routed) return httplib::Server::HandlerResponse::Unhandled;
    response.status = proxy.HasSent(request) ? kNotFound : kForbidden;
    return httplib::Server::HandlerResponse::Handled;
  });
  server.Get(relay::kApiPath, [](const httplib::Request& /*request*/, httplib::Response& response) {
    response.set_content(Discovery(), "application/json");
  });
  server.Post(absl::StrCat(relay::kApiPath, "/(?:namespaces/([^/]+)/)?(queries|changes)"),
              [&](const httplib::Request& request, httplib::Response& response,
                  const httplib::ContentReader& read) {
                const Permit permit = {proxy.UserOf(request), request.matches[2] == "changes",
                                       request.matches[1]};
                response.set_content(relay::Encode(PerformPosted(fan_out, turns, permit, read)),
                                     "application/octet-stream");
              });
}

}  // namespace

absl::Status ServeCommands(Api& api, const FanOut& fan_out, int port, const std::string& folder) {
  ASSIGN_OR_RETURN(const FrontProxy proxy, FrontProxy::Read(api));
  httplib::SSLServer server((folder + "/tls.crt").c_str(), (folder + "/tls.key").c_str());
  if (!server.is_valid())
    return absl::FailedPreconditionError("cannot use tls.crt and tls.key in " + folder);
  if (!proxy.RequireOf(server.ssl_context())) {
    return absl::FailedPreconditionError(
        "the API server's --requestheader-client-ca-file has no certificate");
  }
  server.new_task_queue = [] { return new httplib::ThreadPool(kCommandThreads); };
  server.set_keep_alive_max_count(1);
  ShareThreads(server.ssl_context(), kCommandThreads, kRequestsOfOneApiServer);
  Turns turns(kQueriesOfOneNamespace);
  AddRoutes(server, proxy, fan_out, turns);

  absl::Notification has_ended;
  bool is_outdated = false;
  std::jthread watcher([&] {
    while (!is_outdated && !has_ended.WaitForNotificationWithTimeout(absl::Minutes(1)))
      is_outdated = FrontProxy::Read(api).value_or(proxy) != proxy;
    server.stop();
  });
  const absl::Status ended = ListenEverywhere(server, port);
  has_ended.Notify();
  watcher.join();
  return is_outdated
             ? absl::AbortedError("the API server's front proxy has changed, so this starts anew")
             : ended;
}

}  // namespace rdmashim::agent
