#include "policy/explain.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "policy/ceiling.h"
#include "policy/types.h"
#include "policy/values.h"

namespace rdmashim::policy {
namespace {

std::string Quoted(uint32_t qp_types) {
  return "\"" + absl::StrJoin(WordsIn(qp_types, kQpTypeWords), "\", \"") + "\"";
}

}  // namespace

std::string Explain(const Policy& policy, const Need& need) {
  const KeyRow& row = RowOf(need.key);
  const std::string key = NameOf(need.key);
  const std::string value = ValueOf(need);
  if (row.IsFixed()) return absl::Substitute(std::string(row.text), key, value);
  if (policy.ceiling && !policy.ceiling->Allows(need)) {
    return absl::StrCat(key, " of the site's ceiling ", kCeilingPath, " does not allow ", value,
                        "; ask its administrator");
  }
  // These two defaults follow from other things, so the file alone does not show why they refuse.
  const bool set_in_file = policy[need.key].set_in_file;
  if (need.key == Key::kDmabuf && !set_in_file) {
    return key + " is off, as no NIC is granted; to allow this, set it to true";
  }
  if (need.key == Key::kQpTypes && !set_in_file && need.value != kRawPacket) {
    return absl::StrCat("\"", value, "\" QPs would get round the policy's path rules; to allow ",
                        "them all the same, name them in ", key);
  }
  const bool words = row.syntax.type == Type::kWords;
  return absl::Substitute(TypeOf(need.key).refusal, key,
                          words ? absl::StrReplaceAll(value, {{"|", "\" or \""}}) : value,
                          ValueOf({.key = need.key, .value = policy[need.key].number})) +
         (need.self ? ", or \"self\"" : "");
}

std::vector<std::string> Notes(const Policy& policy) {
  std::vector<std::string> notes;
  if (policy.ceiling) {
    notes.push_back(absl::StrCat("the ceiling ", kCeilingPath, " bounds each list as well"));
  }
  if (!policy.enforce()) {
    notes.emplace_back("mode is \"audit\": what the rules forbid is logged and allowed");
  }
  const uint64_t unconnected = policy[Key::kQpTypes].number & kUnconnectedTypes;
  if (policy.RestrictsPaths() && !policy[Key::kQpTypes].set_in_file) {
    notes.push_back(Quoted(kUd | kDriverType) +
                    " QPs are off, as they would get round the path rules; name them in "
                    "rdma.qp_types to have them all the same");
  } else if (policy.RestrictsPaths() && unconnected != 0) {
    notes.push_back("rdma.qp_types names " + Quoted(unconnected) +
                    ", with which a program can address the NIC itself; the path rules hold for "
                    "connected QPs only");
  }
  if (policy[Key::kDevx].number != 0) {
    notes.emplace_back(
        "rdma.devx lets a program command mlx5 firmware itself; only rdma.devices holds against "
        "that");
  }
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
