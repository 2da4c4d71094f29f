#include "agent/https/offloaded_api.h"

namespace rdmashim::agent {

void OffloadedApi::Call(const std::string& method, const std::string& path, nlohmann::json body,
                        Done<nlohmann::json> done) {
  waiting_.push_back(
      std::make_shared<Request>(Request{method, path, std::move(body), std::move(done)}));
  SendNext();
}

void OffloadedApi::SendNext() {
  if (under_way_ == kMostCallsAtOnce || waiting_.empty()) return;
  ++under_way_;
  const std::shared_ptr<Request> request = waiting_.front();
  waiting_.pop_front();
  loop_.Offload(
      [this, request] {
        request->answer = client_.Call(request->method, request->path, request->body);
      },
      [this, request] {
        --under_way_;
        SendNext();
        std::exchange(request->done, nullptr)(std::move(request->answer));
      });
}

std::shared_ptr<void> OffloadedApi::Watch(const std::string& path, Watcher watcher) {
  struct Shared {
    Watcher watcher;
    ApiClient::Stopper stopper{};
    absl::Status status{};
    bool is_closed = false;
  };
  const auto shared = std::make_shared<Shared>();
  shared->watcher = std::move(watcher);
  const auto opened = [this, shared] {
    loop_.Post([shared] {
      if (!shared->is_closed) shared->watcher.opened();
    });
  };
  const auto take = [this, shared](nlohmann::json event) {
    loop_.Post([shared, event = std::move(event)] {
      if (!shared->is_closed) shared->watcher.event(event);
    });
  };
  loop_.Offload([=, this] { shared->status = client_.Stream(path, shared->stopper, opened, take); },
                [shared] {
                  if (!shared->is_closed) shared->watcher.ended(shared->status);
                });
  return {shared.get(), [shared](void* /*itself*/) {
            shared->is_closed = true;
            shared->stopper.Stop();
          }};
}

}  // namespace rdmashim::agent
