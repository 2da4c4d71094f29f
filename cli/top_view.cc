#include "cli/top_view.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/printable.h"
#include "cli/table.h"
#include "control/status_report.h"

namespace rdmashim::cli {
namespace {

TopEntry EntryOfSandbox(const Json& sandbox) {
  constexpr size_t kRefusalsShown = 3;
  TopEntry entry = {.name = Printable(sandbox["sandbox"]),
                    .has_traffic = sandbox.contains("traffic")};
  if (entry.has_traffic) entry.traffic = control::Traffic::FromJson(sandbox["traffic"]);
  entry.remark = control::OwnerText(sandbox);
  if (entry.remark.empty()) {
    entry.remark = absl::StrCat("pid ", sandbox["pid"].dump(), " ", Printable(sandbox["program"]));
  }
  const auto uses = control::UseTexts(sandbox);
  if (!uses.empty())
    entry.details.push_back("uses " + absl::StrJoin(uses, ", ", absl::PairFormatter(" ")));
  const std::vector<std::string> refusals = control::RecentRefusalTexts(sandbox);
  for (size_t i = refusals.size() - std::min(refusals.size(), kRefusalsShown); i < refusals.size();
       ++i) {
    entry.details.push_back("refused " + refusals[i]);
  }
  return entry;
}

// The greatest first, and names in their own order.
bool ComesBefore(const TopEntry& one, const TopEntry& other, size_t order) {
  const auto figure = [order](const control::Traffic& traffic) {
    return std::array<std::optional<uint64_t>, kTopOrders.size()>{
        traffic.sent_per_second, traffic.received_per_second, traffic.connections, traffic.stalled,
        std::nullopt}[order];
  };
  const auto [ours, theirs] = std::pair(figure(one.traffic), figure(other.traffic));
  return ours != theirs ? ours > theirs : one.name < other.name;
}

}  // namespace

TopView::TopView(const std::vector<Reply>& replies, PeerNames& names)
    : json_({{"version", 1},
             {"sandboxes", Json::array()},
             {"peers", Json::array()},
             {"unanswered", Unanswered(replies)}}) {
  struct Peer {
    control::Traffic traffic;
    std::vector<std::string> sandboxes;
  };
  std::map<std::string, Peer> peers;
  auto& [by_sandbox, by_peer] = entries_;
  for (const auto& [id, answer] : replies) {
    if (!answer.ok()) {
      faults_.push_back(Printable(absl::StrCat("sandbox ", id, ": ", answer.status().message())));
      continue;
    }
    json_["sandboxes"].push_back(*answer);
    total_.Add(by_sandbox.emplace_back(EntryOfSandbox(*answer)).traffic);
    if (!by_sandbox.back().has_traffic) continue;
    for (const Json& one : (*answer)["traffic"]["peers"]) {
      Peer& peer = peers[one["peer"]];
      peer.traffic.Add(control::Traffic::FromJson(one));
      peer.sandboxes.push_back(id);
    }
  }
  peers.erase("");  // the QPs that have none
  for (const auto& [address, peer] : peers) {
    const std::string& name = names.Of(address);
    by_peer.push_back(
        {.name = Printable(name.empty() ? address : absl::StrCat(address, " (", name, ")")),
         .traffic = peer.traffic,
         .remark = Printable(absl::StrJoin(peer.sandboxes, ", "))});
    Json json = {{"peer", address},
                 {"peer_name", name.empty() ? Json() : Json(name)},
                 {"sandboxes", peer.sandboxes}};
    json.update(peer.traffic.ToJson());
    json_["peers"].push_back(std::move(json));
  }
}

std::string TopView::Headline() const {
  return absl::StrFormat("sandboxes %d, connections %d, stalled %d, sent/s %s, received/s %s",
                         entries_[0].size(), total_.connections, total_.stalled,
                         FigureText(total_.sent_per_second),
                         FigureText(total_.received_per_second));
}

std::vector<std::string> TopView::Lines(const TopLayout& layout) const {
  std::vector<const TopEntry*> sorted;
  for (const TopEntry& entry : entries_[layout.grouping]) sorted.push_back(&entry);
  std::ranges::sort(sorted, [&](const TopEntry* one, const TopEntry* other) {
    return ComesBefore(*one, *other, layout.order);
  });
  if (layout.reversed) std::ranges::reverse(sorted);

  const bool by_peer = layout.grouping == 1;
  Table table({by_peer ? "PEER" : "SANDBOX", "QPS", "SENT/S", "RECEIVED/S", "STALLED",
               by_peer ? "SANDBOXES" : "OWNER"});
  for (const TopEntry* entry : sorted) {
    const auto count = [&](uint64_t number) {
      return entry->has_traffic ? absl::StrCat(number) : kUnknown;
    };
    const control::Traffic& traffic = entry->traffic;
    table.Add({entry->name, count(traffic.connections), FigureText(traffic.sent_per_second),
               FigureText(traffic.received_per_second), count(traffic.stalled), entry->remark});
  }
  const std::vector<std::string> aligned = absl::StrSplit(table.Text(), '\n');
  std::vector<std::string> lines = {aligned[0]};
  for (size_t i = 0; i < sorted.size(); ++i) {
    lines.push_back(aligned[i + 1]);
    for (const std::string& detail : sorted[i]->details) lines.push_back("  " + detail);
  }
  lines.insert(lines.end(), faults_.begin(), faults_.end());
  return lines;
}

}  // namespace rdmashim::cli
