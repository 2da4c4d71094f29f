// Brokers' connections, as `connections`, `apply` and `cut` print them.
#pragma once

#include <map>
#include <mutex>
#include <ostream>
#include <string>
#include <vector>

#include "cli/peer_names.h"
#include "control/connection.h"

namespace rdmashim::cli {

class ConnectionList {
 public:
  // Thread-safe; for `Ask`. It takes `connections` out of the answer.
  void Take(Json& answer);

  [[nodiscard]] size_t size() const;
  [[nodiscard]] size_t CountOf(const std::string& sandbox) const;

  // A report of a change has the rule that refuses each one in place of its state and traffic.
  enum class Kind : uint8_t { kWatched, kRefused };
  void PrintTable(Kind kind, std::ostream& out);
  // A JSON array.
  void PrintJson(Kind kind, std::ostream& out);

 private:
  struct OfSandbox {  // NOLINT(bugprone-exception-escape): moving a Json does not throw
    Json owner;
    std::vector<control::Connection> connections;
  };

  std::mutex mutex_;
  std::map<std::string, OfSandbox> sandboxes_;
  PeerNames names_;
};

}  // namespace rdmashim::cli
