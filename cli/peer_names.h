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
  // Empty if the peer has no name. The file is read when the first name is asked for.
  const std::string& Of(const std::string& peer) {
    const auto [found, fresh] = names_.try_emplace(peer);
    if (!fresh || peer.empty()) return found->second;
    if (!hosts_) hosts_ = Read();
    return found->second = hosts_->NameOf(peer);
  }

 private:
  static policy::HostNames Read() {
    if (!Exists(policy::kHostsPath)) return {};
    absl::StatusOr<policy::HostNames> hosts = policy::HostNames::Read();
    if (!hosts.ok()) Log(LogLevel::kWarn, std::string(hosts.status().message()));
    return std::move(hosts).value_or(policy::HostNames());
  }

  std::optional<policy::HostNames> hosts_;
  std::map<std::string, std::string> names_;
};

}  // namespace rdmashim::cli
