// Serves /ready and /metrics: GET over HTTP, one request for each connection. The packages cannot
// have cpp-httplib, whose library has another name on each system.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "agent/link/endpoint.h"
#include "agent/link/io_loop.h"

namespace rdmashim::agent {

// By their paths. An error becomes status 503. Requests that overlap share one answer.
using Pages = std::map<std::string, std::function<void(Done<std::string> answer)>>;

inline constexpr size_t kMostRequestBytes = 8192;
inline constexpr size_t kMostPageReaders = 64;
inline constexpr size_t kMostPageReadersOfOneAddress = 16;

// The path that a request asks for, without its query. Nothing if it is no GET.
std::optional<std::string> PathOfRequest(std::string_view head);

class PageServer {
 public:
  // It must last as long as the loop runs.
  static absl::StatusOr<std::unique_ptr<PageServer>> Listen(IoLoop& loop, const Endpoint& endpoint,
                                                            Pages pages);
  virtual ~PageServer() = default;

  [[nodiscard]] virtual uint16_t port() const = 0;
};

}  // namespace rdmashim::agent
