// The Kubernetes API over HTTPS, as a pod's service account.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "absl/time/time.h"
#include "agent/kubernetes/api.h"
#include "base/unique_fd.h"

namespace httplib {
class SSLClient;
}  // namespace httplib

namespace rdmashim::agent {

// Thread-safe. A call has a connection to itself, and leaves it open for the next.
class ApiClient : public Api {
 public:
  // Lets another thread end a Stream.
  class Stopper {
   public:
    void Stop();

   private:
    friend class ApiClient;
    bool Hold(int socket);

    std::mutex mutex_;
    bool is_stopped_ = false;
    UniqueFd socket_;
  };

  // `account` is the folder with the token and ca.crt.
  ApiClient(std::string host, int port, std::string account);
  ~ApiClient() override;

  absl::StatusOr<nlohmann::json> Call(const std::string& method, const std::string& path,
                                      const nlohmann::json& body) override;

  // Reads one watch to its end, which is OK if the server has chosen it. If the server's machine
  // cannot be reached, that comes within kLongestSilence.
  absl::Status Stream(const std::string& path, Stopper& stopper,
                      const std::function<void()>& opened,
                      const std::function<void(nlohmann::json event)>& take);

  // Calls `changed` whenever that object may have changed, and at least every ten minutes. The
  // caller then reads it afresh, so no event needs decoding, and none can be missed.
  [[noreturn]] void Watch(const std::string& collection, const std::string& name,
                          const std::function<void()>& changed);

 private:
  using Connection = std::unique_ptr<httplib::SSLClient>;

  [[nodiscard]] Connection Connect(int read_seconds) const;
  // Null if there is none.
  Connection TakeIdle();

  const std::string host_;
  const int port_;
  const std::string account_;
  std::mutex mutex_;
  std::vector<std::pair<Connection, absl::Time>> idle_;  // the most recently used last
};

}  // namespace rdmashim::agent
