// The names that /etc/rdmashim/hosts gives to peers.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/files.h"
#include "base/log.h"
#include "policy/hosts.h"

namespace rdmashim::cli {

class PeerNames {
 public:
  PeerNames() {
    if (!Exists(policy::kHostsPath)) return;
    absl::StatusOr<policy::Hosts> hosts = policy::Hosts::Read();
    if (!hosts.ok()) Log(LogLevel::kWarn, std::string(hosts.status().message()));
    if (hosts.ok()) hosts_ = *std::move(hosts);
  }

  // Empty if it has none.
  const std::string& Of(const std::string& peer) {
    const auto [found, fresh] = names_.try_emplace(peer);
    if (fresh && hosts_ && !peer.empty()) found->second = hosts_->NameOf(peer);
    return found->second;
  }

 private:
  std::optional<policy::Hosts> hosts_;
  std::map<std::string, std::string> names_;
};

}  // namespace rdmashim::cli
