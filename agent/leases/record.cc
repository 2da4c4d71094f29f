#include "agent/leases/record.h"

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "agent/leases/pod.h"
#include "base/fingerprint.h"

namespace rdmashim::agent {
namespace {

using nlohmann::json;

constexpr const char* kLeasePrefix = "rdmashim-v1-";  // the format's version
constexpr const char* kHolderAnnotation = "rdmashim.holder";
constexpr const char* kNamespaceLabel = "rdmashim.namespace";
constexpr const char* kJobLabel = "rdmashim.job";

// For a label, which has at most 63 bytes. Two texts with one hash only share their watchers.
std::string HashOf(const std::string& text) {
  return absl::StrCat(absl::Hex(Fingerprint(text.data(), text.size()), absl::kZeroPad16));
}

std::string LeaseName(const control::Address& address) {
  const std::string gid(address.gid.begin(), address.gid.end());
  return absl::StrCat(kLeasePrefix, absl::BytesToHexString(gid),
                      address.lid == 0 ? "" : absl::StrCat("-", address.lid));
}

std::optional<control::Address> AddressOfLease(const std::string& name) {
  control::Address address;
  absl::string_view rest = name;
  if (!absl::ConsumePrefix(&rest, kLeasePrefix)) return std::nullopt;
  uint32_t number = 0;
  for (uint8_t& byte : address.gid) {
    if (rest.size() < 2 || !absl::SimpleHexAtoi(rest.substr(0, 2), &number)) return std::nullopt;
    byte = static_cast<uint8_t>(number);
    rest.remove_prefix(2);
  }
  if (absl::ConsumePrefix(&rest, "-") && absl::SimpleAtoi(rest, &number))
    address.lid = static_cast<uint16_t>(number);
  return LeaseName(address) == name ? std::optional(address) : std::nullopt;
}

void AskIfNodeLives(AsyncApi& api, std::vector<RecordedNode> nodes, Done<bool> done) {
  const RecordedNode node = nodes.back();
  nodes.pop_back();
  api.Call("GET", "/api/v1/nodes/" + node.name, {},
           [&api, nodes = std::move(nodes), done = std::move(done)](const auto& found) {
             if (found.ok()) return done(true);
             if (!absl::IsNotFound(found.status())) return done(found.status());
             nodes.empty() ? done(false) : AskIfNodeLives(api, nodes, done);
           });
}

}  // namespace

std::string InNamespace(const std::string& space) {
  return absl::StrCat(kNamespaceLabel, "=", space);
}
std::string InJob(const std::string& job) { return absl::StrCat(kJobLabel, "=", HashOf(job)); }
std::string OnNode(const std::string& node) { return "rdmashim.node-" + HashOf(node); }

std::string LeasePaths::Of(const control::Address& address) const {
  return absl::StrCat(all_, "/", LeaseName(address));
}

bool Record::IsOn(const std::string& node) const {
  return std::ranges::count(nodes, node, &RecordedNode::name) != 0;
}

json Record::Lease() const {
  json labels = {{kAddressLabel, is_withdrawn ? "withdrawn" : pod ? "pod" : "node"}};
  json holder = json::object();
  json owners = json::array();
  for (const RecordedNode& node : nodes) {
    labels[OnNode(node.name)] = "";
    holder["agents"][node.name] = node.endpoint;
    owners.push_back(
        {{"apiVersion", "v1"}, {"kind", "Node"}, {"name", node.name}, {"uid", node.uid}});
  }
  std::string shown = IsShared() ? nodes.front().name : "";
  if (pod) {
    const policy::Identity& identity = pod->identity;
    labels[kNamespaceLabel] = identity.space;
    labels[kJobLabel] = HashOf(identity.job);
    holder["pod"] = {
        {"namespace", identity.space}, {"name", pod_name},        {"uid", pod_uid},
        {"sandbox", pod->sandbox},     {"owner", identity.owner}, {"job", identity.job},
        {"labels", identity.labels}};
    shown = absl::StrCat(identity.space, "/", pod_name);
  }
  return {{"apiVersion", "coordination.k8s.io/v1"},
          {"kind", "Lease"},
          {"metadata",
           {{"name", LeaseName(address)},
            {"labels", labels},
            {"annotations",
             {{kHolderAnnotation, holder.dump(-1, ' ', true, json::error_handler_t::replace)}}},
            {"ownerReferences", owners}}},
          {"spec", {{"holderIdentity", shown}}}};
}

std::optional<Record> Record::Of(const json& lease) {
  const json& metadata = MemberAt(lease, {"metadata"});
  const std::optional<control::Address> address = AddressOfLease(TextAt(metadata, {"name"}));
  if (!address) return std::nullopt;
  Record record = {*address};
  const std::string kind = TextAt(metadata, {"labels", kAddressLabel});
  const json holder =
      json::parse(TextAt(metadata, {"annotations", kHolderAnnotation}), nullptr, false);
  record.is_withdrawn = kind == "withdrawn";
  if (kind == "pod") {
    const json& pod = MemberAt(holder, {"pod"});
    policy::Identity identity = {TextAt(pod, {"owner"}), TextAt(pod, {"job"}),
                                 TextAt(pod, {"namespace"})};
    if (identity.owner.empty() || identity.space.empty()) return record;
    for (const auto& label : MemberAt(pod, {"labels"}).items())
      identity.labels[label.key()] = TextAt(label.value(), {});
    record.pod = {TextAt(pod, {"sandbox"}), std::move(identity)};
    record.pod_name = TextAt(pod, {"name"});
    record.pod_uid = TextAt(pod, {"uid"});
  }
  // Kubernetes takes a deleted node off this list, while others are left.
  for (const json& owner : MemberAt(metadata, {"ownerReferences"})) {
    const std::string name = TextAt(owner, {"name"});
    const json& endpoint = MemberAt(holder, {"agents", name.c_str()});
    if (endpoint.is_string())
      record.nodes.push_back({name, TextAt(owner, {"uid"}), endpoint.get<std::string>()});
  }
  return record;
}

void AskIfHolderLives(AsyncApi& api, const Record& record, Done<bool> done) {
  if (!record.pod) return AskIfNodeLives(api, record.nodes, std::move(done));
  GetPod(api, record.pod->identity.space, record.pod_name,
         [uid = record.pod_uid, done = std::move(done)](const absl::StatusOr<Pod>& pod) {
           if (!pod.ok() && !absl::IsNotFound(pod.status())) return done(pod.status());
           done(pod.ok() && pod->uid == uid && !pod->has_finished);
         });
}

}  // namespace rdmashim::agent
