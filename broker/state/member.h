// A member is those of a sandbox's processes that have the same devices and layers: a pod's
// container, some of a job's tasks, or a nested launch. Most sandboxes have only one.
//
//   Sandbox ── Resources (the ledger, sessions, QP tables)
//      └── Member ── Generation (a Config, and the services that judge by it)
//
// A Generation gives each service the parts that it needs; no folder below this one sees the whole.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "audit/auditor.h"
#include "base/event_loop.h"
#include "base/mutex.h"
#include "broker/rdma/cm.h"
#include "broker/rdma/ledger/ledger.h"
#include "broker/rdma/netlink.h"
#include "broker/rdma/verbs.h"
#include "broker/serve/nodes.h"
#include "broker/session/process_labels.h"
#include "broker/session/sessions.h"
#include "broker/stages/config.h"
#include "broker/state/launches.h"

namespace rdmashim::broker {

// What all the members of a sandbox share.
struct Resources {
  // A later member of a shared sandbox may have limits that the first has not.
  Resources(const std::string& sandbox, const Config& first, Peers::Setup setup)
      : ledger(first.layers(), first.collects_all_needs() || first.scope.deployment.shared),
        peers(sandbox, std::move(setup), loop, std::bind_front(&Resources::HasFirmwareQp, this)) {
    TidyLedgerWhenDue();
  }

  void TidyLedgerWhenDue();

  // As in QpTable.
  void RecordEnds(bool forget);
  // A program may exit as soon as it is cut, and the broker with it. The operator must hear first.
  void AwaitAnswers() const;

  // The addresses that "job" stands for in rdma.peers, or would. None if the hosts file lacks a
  // node.
  const policy::Value& JobPeers(const std::string& job_nodes);

  std::atomic<int64_t> nics_since_ms = 0;  // until a member has been granted one
  EventLoop loop;
  Ledger ledger;
  Peers peers;
  Given given;
  CmIds cm_ids;
  GidTables gid_tables{[this] { cm_ids.answers.TakeBackAll(); }};
  History history;
  Meters meters{peers.local_qps()};
  QpTables qps{loop, history, meters, [this] { cm_ids.connected.Prune(); }};
  Sessions sessions{loop, history};
  ProcessLabels labels;
  Launches launches{labels};

  // Held while the policy changes, and while a member is added, so that none misses a change.
  // Nothing that a tenant has written is parsed under it.
  Mutex<LockRank::kChanging> changing;
  std::atomic<int> unanswered_changes = 0;
  // Keeps the sandbox's summary from being written while a member is handing its own over.
  Mutex<LockRank::kSandbox> summarizing;

 private:
  bool HasFirmwareQp(uint32_t device, uint32_t number);

  std::once_flag job_peers_found_;
  policy::Value job_peers_;
};

// A member's services under one generation of its policy.
struct Generation {
  Generation(Resources& resources, std::shared_ptr<const Config> config, audit::Auditor& auditor,
             BareNetlink& bare_netlink)
      : resources(resources),
        owned_config(std::move(config)),
        auditor(auditor),
        bare_netlink(bare_netlink) {}

  Resources& resources;
  const std::shared_ptr<const Config> owned_config;
  audit::Auditor& auditor;
  BareNetlink& bare_netlink;

  const Config& config = *owned_config;
  const NeedsContext needs_context{config.layers(),
                                   config.rules,
                                   config.grant.rdma,
                                   config.collects_all_needs(),
                                   config.files.generation != 0,
                                   &resources.peers,
                                   config.has_own_sources(),
                                   &resources.gid_tables};
  const Quota quota{config.layers(), resources.ledger, resources.sessions,
                    config.collects_all_needs(),
                    config.scope.learning || config.layers().settings().audit_all()};
  const Recorder recorder{config, auditor};

  const VerbsService verbs{needs_context,   quota,         resources.ledger,
                           resources.given, resources.qps, recorder};
  CmService cm{needs_context, resources.sessions, resources.cm_ids, recorder};
  const NodeService nodes{config,          resources.sessions, resources.labels, resources.ledger,
                          resources.given, resources.loop,     recorder};
  NetlinkService netlink{config, resources.sessions, bare_netlink, recorder};

  // The calls that it is judging or running. A change of policy waits for them.
  std::atomic<size_t> running = 0;
};

// Thread-safe.
class Member {
 public:
  // How an engine knows it.
  struct Origin {
    std::string key{};     // a container's state folder, or what a job's tasks have in common
    std::string cgroup{};  // has all its processes
  };

  Member(Resources& resources, Config config, std::shared_ptr<audit::Auditor> auditor,
         Origin origin);

  [[nodiscard]] std::shared_ptr<Generation> Current();
  // The same, for a call that is judged by it from start to end. It counts as running while the
  // result is held, and for so long the member keeps the generation.
  struct Leave {
    void operator()(Generation* generation) const { --generation->running; }
  };
  [[nodiscard]] std::unique_ptr<Generation, Leave> Enter();

  [[nodiscard]] std::shared_ptr<Generation> Prepare(std::shared_ptr<const Config> config);
  void Switch(std::shared_ptr<Generation> next);
  // Waits until no earlier generation has a call running. Returns false if the deadline comes
  // first.
  bool AwaitEarlierCalls(absl::Time deadline);

  // See Auditor::Summarize.
  void Summarize(audit::Auditor::Stage stage);
  // Leaves nothing behind that the broker's death would lose or strand.
  void Finish();

  Resources& resources;
  const uint64_t id;
  const Origin origin;
  // What its processes' filter and Landlock ruleset were made for.
  const std::shared_ptr<const Config> start;
  const std::shared_ptr<audit::Auditor> auditor;
  // For the refusals that no policy has a say in, of calls that may last as long as they like.
  const Recorder fixed_recorder{*start, *auditor};
  BareNetlink bare_netlink{start->first_netlink_fd, fixed_recorder};

  std::atomic<int> listeners = 0;  // that it is served on; it has no process without one
  std::atomic<bool> has_had_launches = false;

 private:
  Mutex<LockRank::kGenerations> mutex_;
  std::shared_ptr<Generation> current_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Generation>> earlier_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmashim::broker
