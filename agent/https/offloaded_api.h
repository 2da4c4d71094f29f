// An ApiClient for the loop's thread. Each call and each watch blocks a thread of its own.
#pragma once

#include <deque>

#include "agent/https/api_client.h"
#include "agent/leases/async_api.h"

namespace rdmashim::agent {

class OffloadedApi : public AsyncApi {
 public:
  // Further calls wait, so that a busy API server slows the agent down.
  static constexpr int kMostCallsAtOnce = 4;

  // All three must last until the loop has stopped, and its offloaded work has ended.
  OffloadedApi(Loop& loop, ApiClient& client) : loop_(loop), client_(client) {}

  void Call(const std::string& method, const std::string& path, nlohmann::json body,
            Done<nlohmann::json> done) override;
  [[nodiscard]] std::shared_ptr<void> Watch(const std::string& path, Watcher watcher) override;

 private:
  struct Request {  // NOLINT(bugprone-exception-escape): moving a json does not throw
    std::string method;
    std::string path;
    nlohmann::json body;
    Done<nlohmann::json> done;
    absl::StatusOr<nlohmann::json> answer{};
  };

  void SendNext();

  Loop& loop_;
  ApiClient& client_;
  std::deque<std::shared_ptr<Request>> waiting_;
  int under_way_ = 0;
};

}  // namespace rdmashim::agent
