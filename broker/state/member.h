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
#include "broker/rdma/cm.h"
#include "broker/rdma/ledger/ledger.h"
#include "broker/rdma/netlink.h"
#include "broker/rdma/verbs.h"
#include "broker/serve/nodes.h"
#include "broker/session/own_limits.h"
#include "broker/session/sessions.h"
#include "broker/stages/config.h"

namespace rdmashim::broker {

// What all the members of a sandbox have in common.
struct Common {
  // A later member of a shared sandbox may have limits that the first has not.
  explicit Common(const Config& first)
      : ledger(first.layers(), first.collects_all_needs() || first.shared) {
    TidyLedgerWhenDue();
  }

  void TidyLedgerWhenDue();

  // As in QpTable.
  void RecordEnds(bool forget);
  // A program may exit as soon as it is cut, and the broker with it. Its caller must hear first.
  void AwaitAnswers() const;

  EventLoop loop;
  Ledger ledger;
  Given given;
  CmIds cm_ids;
  QpTables qps{loop, [this] { cm_ids.connected.Prune(); }};
  Sessions sessions{loop};
  OwnLimits own_limits;

  // Held while the policy changes, and while a member is added, so that none misses a change.
  std::mutex changing;
  std::atomic<int> unanswered_changes = 0;
};

// A member's services under one generation of its policy.
struct Generation {
  Generation(Common& whole, std::shared_ptr<const Config> compiled, audit::Auditor& records,
             BareNetlink& bare)
      : common(whole), settled(std::move(compiled)), auditor(records), bare_netlink(bare) {}

  Common& common;
  const std::shared_ptr<const Config> settled;
  audit::Auditor& auditor;
  BareNetlink& bare_netlink;

  const Config& config = *settled;
  const NeedsContext needs_context{config.layers(), config.rules, config.grant.rdma,
                                   config.collects_all_needs(), config.files.generation != 0};
  const Quota quota{config.layers(), common.ledger, common.sessions, config.collects_all_needs()};
  const Recorder recorder{config, auditor};

  const VerbsService verbs{needs_context, quota, common.ledger, common.given, common.qps, recorder};
  CmService cm{needs_context, common.sessions, common.cm_ids, recorder};
  const NodeService nodes{config,       common.sessions, common.own_limits, common.ledger,
                          common.given, common.loop,     recorder};
  NetlinkService netlink{config, common.sessions, bare_netlink, recorder};

  // The calls that it is judging or running. A change of policy waits for them.
  std::atomic<size_t> running = 0;
};

// Thread-safe.
class Member {
 public:
  Member(Common& whole, Config settled, std::shared_ptr<audit::Auditor> records);

  [[nodiscard]] std::shared_ptr<Generation> Current();
  // The same, for a call that is judged by it from start to end. It counts as running while the
  // result is held, and for so long the member keeps the generation.
  struct Leave {
    void operator()(Generation* generation) const { --generation->running; }
  };
  [[nodiscard]] std::unique_ptr<Generation, Leave> Enter();

  [[nodiscard]] std::shared_ptr<Generation> Prepare(std::shared_ptr<const Config> config);
  void Switch(std::shared_ptr<Generation> next);
  // Whether any earlier generation still has a call running.
  bool HasEarlierCalls();

  // The inodes of the views that its processes may have mapped, which tell them from others.
  std::vector<uint64_t> Views();

  // Leaves nothing behind that the broker's death would lose or strand.
  void Finish() const;

  Common& common;
  const uint64_t id;
  // What its processes' filter and Landlock ruleset were made for.
  const std::shared_ptr<const Config> start;
  const std::shared_ptr<audit::Auditor> auditor;
  // For the refusals that no policy has a say in, of calls that may last as long as they like.
  const Recorder fixed_recorder{*start, *auditor};
  BareNetlink bare_netlink{start->first_netlink_fd, fixed_recorder};

  // The launches inside it, at any depth, each after the one that it is in. They share its
  // listeners, and last as long as it does.
  struct Nested {
    uint64_t outer;       // the id of the launch that it is in, or 0
    std::string request;  // equal launches share one
    std::vector<policy::Layer> own_layers;
    std::unique_ptr<Member> member;  // its id is in the label of its processes
  };
  std::mutex nested_mutex;  // to add one, Common::changing is needed too
  std::vector<Nested> nested;
  std::atomic<bool> has_nested = false;

 private:
  std::mutex mutex_;
  std::shared_ptr<Generation> current_;
  std::vector<std::shared_ptr<Generation>> earlier_;
  std::vector<uint64_t> views_;
};

}  // namespace rdmashim::broker
