// All the state of one broker, and which part of it each service is given. Nothing below this
// folder sees the whole.
#pragma once

#include <optional>
#include <string>

#include "audit/auditor.h"
#include "base/event_loop.h"
#include "broker/core/config.h"
#include "broker/core/own_rulesets.h"
#include "broker/core/sessions.h"
#include "broker/ledger/ledger.h"
#include "broker/serve/cm.h"
#include "broker/serve/netlink.h"
#include "broker/serve/nodes.h"
#include "broker/serve/verbs.h"

namespace rdmashim::broker {

struct Sandbox {
  Sandbox(std::string id, Config settled, std::optional<audit::Destination> log)
      : config(std::move(settled)),
        auditor(std::move(id), config.policy_hash, std::move(log),
                config.layers().settings().audit_all()) {}

  // Leaves nothing behind that the broker's death would lose or strand.
  void Finish() {
    config.spare_folders.Remove();
    auditor.Flush();
  }

  const Config config;
  audit::Auditor auditor;
  EventLoop loop;
  Ledger ledger{config.layers(), config.collects_all_needs()};
  Sessions sessions{loop};
  OwnRulesets own_rulesets;

  const NeedsContext needs_context{config.layers(), config.rules, config.grant.rdma,
                                   config.collects_all_needs()};
  const Quota quota{config.layers(), ledger, sessions, config.collects_all_needs()};
  const Recorder recorder{config, auditor};

  const VerbsService verbs{needs_context, quota, ledger, recorder};
  CmService cm{needs_context, sessions, recorder};
  const NodeService nodes{config, sessions, own_rulesets, ledger, loop, recorder};
  BareNetlink bare_netlink{config.first_netlink_fd, recorder};
  NetlinkService netlink{config, sessions, bare_netlink, recorder};
};

}  // namespace rdmashim::broker
