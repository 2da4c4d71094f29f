#include "agent/https/servers.h"

#include <httplib.h>

#include "agent/https/fair_share.h"
#include "agent/https/listen.h"
#include "agent/kubernetes/admission.h"

namespace rdmashim::agent {
namespace {

using httplib::Request;
using httplib::Response;

constexpr int kBadRequest = 400;
constexpr int kUnavailable = 503;
constexpr size_t kAdmissionThreads = 512;
constexpr size_t kReviewsOfOneClient = 4;

void Answer(Response& response, const absl::StatusOr<std::string>& text, const char* type,
            int failure) {
  if (text.ok()) return response.set_content(*text, type);
  response.status = failure;
  response.set_content(std::string(text.status().message()), "text/plain");
}

void Configure(httplib::Server& server, size_t threads, size_t most_bytes) {
  server.new_task_queue = [=] { return new httplib::ThreadPool(threads); };
  server.set_payload_max_length(most_bytes);
  // An idle connection would hold a thread.
  server.set_keep_alive_max_count(1);
  // The limit above holds only for a body whose size is told.
  server.set_pre_routing_handler([](const Request& request, Response& response) {
    using enum httplib::Server::HandlerResponse;
    if (!request.has_header("Transfer-Encoding") && !request.has_header("Content-Encoding") &&
        (request.method == "GET" || request.has_header("Content-Length")))
      return Unhandled;
    response.status = kBadRequest;
    return Handled;
  });
}

}  // namespace

absl::Status ServeAdmission(int port, const std::string& folder) {
  httplib::SSLServer server((folder + "/tls.crt").c_str(), (folder + "/tls.key").c_str());
  if (!server.is_valid())
    return absl::FailedPreconditionError("cannot use tls.crt and tls.key in " + folder);
  // The API server takes an object of 3 MiB, and an update's review has the old one too.
  Configure(server, kAdmissionThreads, 7 << 20);
  ShareThreads(server.ssl_context(), kAdmissionThreads, kReviewsOfOneClient);
  server.Get("/ready", [](const Request& /*request*/, Response& /*response*/) {});
  server.Post("/review", [](const Request& request, Response& response) {
    Answer(response, Review(request.body), "application/json", kBadRequest);
  });
  return ListenEverywhere(server, port);
}

}  // namespace rdmashim::agent
