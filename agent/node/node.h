// All that the agent does to the machine that it runs on, a step at a time. Each step changes only
// what is not yet as it should be, and so may be repeated.
#pragma once

#include <optional>

#include "absl/functional/function_ref.h"
#include "agent/node/handler.h"
#include "agent/node/site_files.h"
#include "control/peers.h"
#include "control/state_folders.h"

namespace rdmashim::agent {

struct NodeSettings {
  std::string build{};  // the folder that has the programs to install
  std::string home = "/opt/rdmashim";
  std::string site = "/etc/rdmashim";
  std::string logs = "/var/log/rdmashim";
  std::string state = control::kStateRoot;
  std::string command_link = "/usr/local/bin/rdmashim";
  std::string claims_marker = control::kAgentClaimsAddresses;
  std::string boot_rules = "/etc/tmpfiles.d/rdmashim-agent.conf";
  uint64_t most_log_bytes = uint64_t{100} << 20;
  int logs_kept = 4;

  std::string engine_socket{};
  bool configures_engine = true;
  // Each of these is found out if it is empty.
  std::string engine_config{};
  std::string engine_unit{};
  std::string model_handler{};
};

class Node {
 public:
  using Report = absl::FunctionRef<void(const std::string& what)>;

  Node(NodeSettings settings, Changes changes)
      : settings_(std::move(settings)), changes_(std::move(changes)) {}

  [[nodiscard]] bool IsTouched() const;
  [[nodiscard]] bool HasSiteFiles() const { return changes_.IsSet(kHasSiteFilesFlag); }
  [[nodiscard]] bool HasUnappliedFiles() const { return changes_.IsSet(kUnappliedFlag); }
  absl::Status MarkApplied() { return changes_.Set(kUnappliedFlag, false); }
  // Whether the engine that Inspect found has ended since. Its files may then have changed.
  [[nodiscard]] bool HasEngineEnded() const;
  [[nodiscard]] std::string Command() const;
  // The ceiling's audit.file; empty if it has none, or that is no file.
  [[nodiscard]] std::string AuditLog() const;

  // These four, in this order, make the node ready.
  absl::Status InstallPrograms();
  absl::Status Inspect();
  // `has_pods` says whether any pod here has the RuntimeClass, with a broker or without.
  absl::Status WriteSite(SiteTexts files, absl::FunctionRef<bool()> has_pods);
  // `restarting` is called before the engine is. If that does not come back with the handler, it
  // gets its earlier files and a second restart.
  absl::Status Register(Report restarting);

  // Whether pods must have their addresses confirmed before they use them.
  [[nodiscard]] bool ClaimsAddresses() const;
  // Makes that so if one of the site's files names peers by their owners, and otherwise not.
  absl::Status MarkClaims();

  // Rotates the log, and removes the builds that have ended.
  absl::Status Tidy();

  // Leaves only the audit log.
  absl::Status Remove(Report restarting);

 private:
  [[nodiscard]] absl::StatusOr<engines::PodEngine> FindEngine() const;
  [[nodiscard]] std::string WrittenSetting(const std::string& name) const;
  absl::Status RestartWithHandler();

  const NodeSettings settings_;
  Changes changes_;
  std::optional<engines::PodEngine> engine_;
  std::optional<Handler> handler_;
  int failed_restarts_ = 0;
  absl::Status last_failure_;
};

}  // namespace rdmashim::agent
