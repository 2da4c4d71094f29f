#include "policy/explain.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "base/printable.h"
#include "policy/cut.h"
#include "policy/identity.h"
#include "policy/implied.h"
#include "policy/path_settings.h"
#include "policy/types.h"
#include "policy/values.h"

namespace rdmashim::policy {
namespace {

std::string Quoted(uint32_t qp_types) {
  return "\"" + absl::StrJoin(WordsIn(qp_types, kQpTypeWords), "\", \"") + "\"";
}

const char* PathKeysOf(const Policy& policy) {
  const bool has_rule = std::ranges::any_of(kKeys, [&](const KeyRow& row) {
    return row.syntax.path_rule && row.IsRule() && policy.Restricts(row.key);
  });
  return !SetsPaths(policy) ? "path rules" : has_rule ? "path rules and settings" : "path settings";
}

// Whether a rule that names owners has refused the peer for its owner, and not for its address.
bool IsOfStranger(const Policy& policy, const Need& need) {
  const Value& peers = policy[Key::kPeers];
  return need.key == Key::kPeers && !need.names.empty() && !need.self &&
         (peers.self || std::ranges::any_of(peers.entries, NamesOwners));
}

std::string ExplainOwn(const Policy& policy, const Need& need) {
  const std::string key = NameOf(need.key);
  const std::string value = ValueOf(need);
  // These defaults follow from other things, so the file alone does not show why they refuse.
  const bool set_in_file = policy[need.key].set_in_file;
  if (need.key == Key::kDmabuf && !set_in_file) {
    return key + " is off, as no NIC is granted; to allow this, set it to true";
  }
  if (need.key == Key::kQpTypes && !set_in_file && need.value != kRawPacket) {
    return absl::StrCat("\"", value, "\" QPs would get round the policy's ", PathKeysOf(policy),
                        "; to allow them all the same, name them in ", key);
  }
  if (const std::optional<Key> rule = RuleUndoneBy(need.key, policy);
      rule && !set_in_file && RowOf(need.key).syntax.type == Type::kSwitch) {
    return absl::StrCat(key, " is off, as ", NameOf(*rule),
                        " would not hold there; to allow this all the same, set it to true");
  }
  if (RowOf(need.key).syntax.type == Type::kLevel) {
    const Need has = {.key = need.key, .value = policy[need.key].number};
    return absl::Substitute(TypeOf(need.key).refusal, key, LiteralOf(need),
                            has.value == 0 ? "off" : LiteralOf(has));
  }
  if (IsOfStranger(policy, need)) {
    return absl::StrCat(key, " does not name the owner of the peer at ", value,
                        "; connect to a peer that it names, or add that address to allow all who "
                        "are there");
  }
  const bool words = RowOf(need.key).syntax.type == Type::kWords;
  return absl::Substitute(TypeOf(need.key).refusal, key,
                          words ? absl::StrReplaceAll(value, {{"|", "\" or \""}}) : value,
                          ValueOf({.key = need.key, .value = policy[need.key].number})) +
         (need.self ? ", or \"self\"" : "");
}

std::string NameOfSiteLayer(const Layer& layer) {
  return (layer.kind == Layer::Kind::kCeiling ? "the site's ceiling " : "the tenant's policy ") +
         layer.path;
}

void AddNotesOnLayers(const Layers& layers, std::vector<std::string>& notes) {
  for (const Layer& layer : layers.all()) {
    if (layer.kind == Layer::Kind::kCut || layer.kind >= Layer::Kind::kJob) continue;
    notes.push_back(NameOfSiteLayer(layer) +
                    (layer.policy.enforce()
                         ? " bounds each list as well"
                         : absl::StrCat(" is in ", layer.policy.mode(),
                                        " mode: what it forbids is only logged")));
  }
  const Policy& job = layers.job().policy;
  if (layers.observes()) {
    notes.emplace_back("no file enforces, so a job is only observed: nothing is refused or hidden");
    if (layers.settings().audit_file().empty())
      notes.emplace_back(
          "only `rdmashim status` shows what is observed; set audit.file to keep it");
  } else if (!job.enforce()) {
    notes.push_back(
        absl::StrCat("mode is \"", job.mode(), "\": what the rules forbid is logged and allowed"));
  }
  if (!job.audit_file().empty() && job.audit_file() != layers.settings().audit_file()) {
    notes.push_back("audit.file has no effect, as the site sends every record to " +
                    layers.settings().audit_file());
  }
}

// Of what the job's file asks for, what another layer overrules.
void AddNotesOnOverruledKeys(const Layers& layers, std::vector<std::string>& notes) {
  for (const KeyRow& row : kKeys) {
    const Value& asked = layers.job().policy[row.key];
    const Value& got = layers.settings()[row.key];
    const bool lost_versions = row.key == Key::kAccept && asked.entries != got.entries;
    if (!asked.set_in_file || (asked.number == got.number && !lost_versions)) continue;
    notes.push_back(NameOf(row.key) +
                    " is not as the policy sets it, as a site's file overrules it");
  }
}

void AddNotesOnGpus(const Layers& layers, std::vector<std::string>& notes) {
  for (const Key key : {Key::kStorage, Key::kGdrcopy}) {
    if (!layers.Refuses({.key = Key::kPeermem}) || layers.Refuses({.key = key})) continue;
    notes.push_back(absl::StrCat("gpu.peermem = false only hides the module, as ", NameOf(key),
                                 " needs the same registration of GPU memory; leave that key out"));
  }
  if (layers.settings().gpu_strict()) {
    notes.emplace_back(
        "gpu.strict is on: classes and controls hold against a racing thread, but for the memory "
        "classes of RM_ALLOC_MEMORY");
    return;
  }
  for (const Layer& layer : layers.all()) {
    const std::optional<Key> rule = RuleUndoneBy(Key::kGpuStrict, layer.policy);
    if (!rule || !layer.policy.enforce()) continue;
    notes.push_back(absl::StrCat("gpu.strict is false in ", layer.path, ", so ", NameOf(*rule),
                                 " does not hold against a racing thread; leave that key out"));
  }
}

void AddNotesOnDevx(const Policy& policy, std::vector<std::string>& notes) {
  if (policy[Key::kDevx].number == kDevxUnvetted) {
    notes.emplace_back(
        "rdma.devx lets a program command mlx5 firmware itself; only rdma.devices holds against "
        "that, unless you set it to \"vetted\"");
  }
  if (policy[Key::kDevx].number != kDevxVetted) return;
  if ((verbs::kAccessAllRemote & ~policy[Key::kRemoteAccess].number) != 0) {
    notes.emplace_back(
        "a UMR work request changes a key's rights with no command, so a DEVX key that allows UMR "
        "needs all three of rdma.remote_access");
  }
}

}  // namespace

std::string Explain(const Layers& layers, const Need& need) {
  const KeyRow& row = RowOf(need.key);
  const std::string key = NameOf(need.key);
  const std::string value = ValueOf(need);
  if (row.IsFixed()) return absl::Substitute(std::string(row.text), key, value);
  const Layer* layer = layers.Deciding(need);
  if (layer == nullptr) {
    return absl::StrCat(key,
                        " has only the devices that the container or the job was given, and not ",
                        value, "; use one of those");
  }
  if (layer->kind == Layer::Kind::kCut) {
    const std::string reason = ReasonOfCut(*layer, need);
    return absl::StrCat("since `rdmashim cut`",
                        reason.empty() ? "" : " (" + Printable(reason) + ")", ", ", key,
                        " does not allow ", value, "; `rdmashim uncut` lifts that");
  }
  if (layer->kind < Layer::Kind::kJob) {
    const bool is_stranger = IsOfStranger(layer->policy, need);
    return absl::StrCat(
        key, " of ", NameOfSiteLayer(*layer),
        is_stranger ? " does not name the owner of the peer at " : " does not allow ", value,
        is_stranger ? "; connect to a peer that it names, or" : ";", " ask its administrator");
  }
  const std::string source = layer->kind == Layer::Kind::kOptions ? "--device or --gpu"
                             : layer->path.empty()                ? "the default policy"
                                                                  : layer->path;
  return absl::StrCat(ExplainOwn(layer->policy, need), " (", source, ")");
}

std::vector<std::string> Notes(const Layers& layers) {
  std::vector<std::string> notes;
  AddNotesOnLayers(layers, notes);
  AddNotesOnOverruledKeys(layers, notes);
  std::ranges::move(NotesOnPathSettings(layers), std::back_inserter(notes));
  const Policy& policy = layers.settings();
  const bool names_types = std::ranges::any_of(
      layers.all(), [](const Layer& layer) { return layer.policy[Key::kQpTypes].set_in_file; });
  const uint64_t unconnected = policy[Key::kQpTypes].number & kUnconnectedTypes;
  if (policy.RestrictsPaths() && !names_types) {
    notes.push_back(Quoted(kUd | kDriverType) + " QPs are off, as they would get round the " +
                    PathKeysOf(policy) + "; name them in rdma.qp_types to have them all the same");
  } else if (policy.RestrictsPaths() && unconnected != 0) {
    notes.push_back("rdma.qp_types names " + Quoted(unconnected) +
                    ", with which a program can address the NIC itself; the " + PathKeysOf(policy) +
                    " hold for connected QPs only");
  }
  if (std::ranges::any_of(layers.all(), [](const Layer& layer) {
        return std::ranges::any_of(layer.policy[Key::kPeers].entries, NamesOwners);
      })) {
    notes.emplace_back(
        "rdma.peers names owners, which only a Slurm job or a pod has, and only with "
        "rdmashim-agent; without that, Slurm's \"job\" is all who are on the job's nodes");
  }
  if (policy.Accepts(kSharedSources)) {
    notes.emplace_back(
        "accept has \"shared_sources\": a container can send from another's address, and so pass "
        "for it");
  }
  AddNotesOnDevx(policy, notes);
  AddNotesOnGpus(layers, notes);
  if (policy.Accepts(kHiddenNodes)) {
    notes.emplace_back(
        "accept has \"hidden_nodes\": without Landlock, a program can open the nodes itself");
  }
  if (policy.Accepts(kNetlinkView)) {
    notes.emplace_back(
        "accept has \"netlink_view\": io_uring is allowed, and can make a real RDMA netlink "
        "socket");
  }
  return notes;
}

}  // namespace rdmashim::policy
