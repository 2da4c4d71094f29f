// Those of a sandbox's processes that have the same devices and layers: a pod's container, some of
// a job's tasks, or a nested launch. Most sandboxes have only one member. This says which part of
// the state each service is given; nothing below this folder sees the whole.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "audit/auditor.h"
#include "base/event_loop.h"
#include "broker/core/config.h"
#include "broker/core/own_limits.h"
#include "broker/core/sessions.h"
#include "broker/ledger/ledger.h"
#include "broker/serve/cm.h"
#include "broker/serve/netlink.h"
#include "broker/serve/nodes.h"
#include "broker/serve/verbs.h"

namespace rdmashim::broker {

// What all the members of a sandbox have in common.
struct Common {
  // A later member of a shared sandbox may have limits that the first has not.
  explicit Common(const Config& first)
      : ledger(first.layers(), first.collects_all_needs() || first.shared) {}

  EventLoop loop;
  Ledger ledger;
  Sessions sessions{loop};
  OwnLimits own_limits;
  CmIds cm_ids;
};

struct Member {
  Member(Common& whole, Config settled, std::shared_ptr<audit::Auditor> records)
      : common(whole), config(std::move(settled)), auditor(std::move(records)) {}

  // Leaves nothing behind that the broker's death would lose or strand.
  void Finish() const {
    config.spare_folders.Remove();
    auditor->Flush();
  }

  Common& common;
  const Config config;
  const std::shared_ptr<audit::Auditor> auditor;

  const NeedsContext needs_context{config.layers(), config.rules, config.grant.rdma,
                                   config.collects_all_needs()};
  const Quota quota{config.layers(), common.ledger, common.sessions, config.collects_all_needs()};
  const Recorder recorder{config, *auditor};

  const VerbsService verbs{needs_context, quota, common.ledger, recorder};
  CmService cm{needs_context, common.sessions, common.cm_ids, recorder};
  const NodeService nodes{config,        common.sessions, common.own_limits,
                          common.ledger, common.loop,     recorder};
  BareNetlink bare_netlink{config.first_netlink_fd, recorder};
  NetlinkService netlink{config, common.sessions, bare_netlink, recorder};

  // The launches inside it, at any depth. They share its listeners, and last as long as it does.
  struct Nested {
    uint64_t key;         // in the label of its processes
    uint64_t outer;       // the key of the launch that it is in, or 0
    std::string request;  // equal launches share one
    std::unique_ptr<Member> member;
  };
  std::mutex nested_mutex;
  std::vector<Nested> nested;
  std::atomic<bool> has_nested = false;
};

}  // namespace rdmashim::broker
