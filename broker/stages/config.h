// One generation of a policy, met with the host. It never changes: `rdmashim apply` makes another.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/result.h"
#include "base/shared_memory.h"
#include "broker/stages/deployment.h"
#include "confine/automounts.h"
#include "confine/guarded_nodes.h"
#include "confine/landlock.h"
#include "confine/spare_folders.h"
#include "grant/grant.h"
#include "policy/policy_file.h"
#include "protocol/handshake.h"
#include "protocol/mailbox.h"

namespace rdmashim::broker {

// What a member began with, which no change of policy alters.
struct Scope {
  Deployment deployment{};
  grant::Narrowing narrowing{};
  bool learning = false;
  // It makes its own calls, and the broker is only told of them. Survey sets this, by the layers.
  bool observed = false;
  bool is_one_rank = false;  // a launcher started the sandbox as one of several ranks on this node
};

struct Config {
  [[nodiscard]] const policy::Layers& layers() const { return grant.layers; }
  // Whether needs are worked out even where no rule asks for them. A log's summary has them all.
  [[nodiscard]] bool collects_all_needs() const {
    return scope.learning || scope.observed ||
           layers().settings().Restricts(policy::Key::kAuditFile);
  }
  // Whether it may send only from the addresses of its own network namespace.
  [[nodiscard]] bool has_own_sources() const {
    return scope.deployment.of_containers && !layers().settings().Accepts(policy::kSharedSources);
  }
  // Whether the shim may refuse repeats by itself, unrecorded.
  [[nodiscard]] bool early_check() const { return layers().settings().audit_file().empty(); }
  // What a shim must know of the present generation.
  void TellShim(protocol::Mailbox& mailbox) const {
    mailbox.hides_dmabuf = !rules.dmabuf;
    mailbox.sets_gid = layers().enforced().Restricts(policy::Key::kSetGid);
    mailbox.records_all = layers().settings().audit_all();
  }

  // 0 if the sandbox has this node; -ENOENT if it is hidden; -ENODEV if it is none of ours.
  [[nodiscard]] Result LookUpNode(dev_t number) const {
    const grant::NodeState state = grant.StateOf(number);
    if (state == grant::NodeState::kShown) return 0;
    return state == grant::NodeState::kHidden ? -ENOENT : UnknownNodeError(number);
  }
  [[nodiscard]] Result UnknownNodeError(dev_t number) const {
    return confine::IsAmong(guarded, number) ? -ENOENT : -ENODEV;
  }

  grant::Grant grant;
  policy::RequestRules rules;  // the enforcing layers', and the sealed window's addresses
  policy::PolicyFiles files{grant.layers};
  Scope scope{};
  std::vector<protocol::NodePattern> guarded{};
  int first_netlink_fd = 0;
  std::shared_ptr<const SharedMemory> view{};   // a sysfs::View
  std::vector<std::string> hidden_functions{};  // the PCI functions that the view leaves out
  std::vector<std::string> warnings{};

  // Only the first generation has these.
  std::vector<std::string> objections{};  // why it would not have started, were it not observed
  std::optional<confine::LandlockRuleset> landlock{};
  confine::Automounts automounts{};
  confine::SpareFolders spare_folders{};
};

}  // namespace rdmashim::broker
