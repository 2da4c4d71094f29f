// Brokers' connections, as `connections`, `apply` and `cut` print them.
#pragma once

#include <vector>

#include "cli/peer_names.h"
#include "control/messages.h"
#include "control/registry.h"

namespace rdmashim::cli {

class ConnectionList {
 public:
  // Both must outlive this.
  void Add(const control::Entry& entry, const control::Connections& connections) {
    if (!connections.empty()) sandboxes_.emplace_back(entry, connections);
  }
  [[nodiscard]] bool empty() const { return sandboxes_.empty(); }

  // A report of a change has the rule that refuses each one in place of its state and traffic.
  enum class Kind : uint8_t { kWatched, kRefused };
  void PrintTable(Kind kind);
  // The report, with the connections as its last field, and `also` before that.
  void PrintJson(const Json& report, const char* field, Kind kind,
                 std::pair<const char*, ConnectionList*> also = {});

 private:
  void PrintRows(Kind kind);

  std::vector<std::pair<const control::Entry&, const control::Connections&>> sandboxes_;
  PeerNames names_;
};

}  // namespace rdmashim::cli
