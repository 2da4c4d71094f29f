#include "policy/cut.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/printable.h"
#include "policy/hosts.h"
#include "policy/identity.h"
#include "policy/types.h"

namespace rdmashim::policy {
namespace {

// `step` is 1 or -1.
uint64_t Neighbour(uint64_t number, int step) { return number + static_cast<uint64_t>(step); }
verbs::Gid Neighbour(verbs::Gid address, int step) {
  const uint8_t wrapped = step > 0 ? 0 : UINT8_MAX;
  for (auto byte = address.rbegin(); byte != address.rend(); ++byte) {
    *byte = static_cast<uint8_t>(*byte + step);
    if (*byte != wrapped) break;
  }
  return address;
}

template <typename T>
RangeSet<T> Complement(const RangeSet<T>& set) {
  const T last = Neighbour(T{}, -1);
  std::vector<typename RangeSet<T>::Range> gaps;
  T next{};
  for (const auto& [from, to] : set.ranges()) {
    if (next < from) gaps.emplace_back(next, Neighbour(from, -1));
    if (to == last) return RangeSet<T>(std::move(gaps));
    next = Neighbour(to, 1);
  }
  gaps.emplace_back(next, last);
  return RangeSet<T>(std::move(gaps));
}

Layer CutLayer() {
  Policy policy = Policy::AllowingAll();
  policy[Key::kAccept].unbounded = true;
  policy[Key::kQpTypes].number = kRc | kUc | kXrc;
  policy[Key::kDevx].number = kDevxVetted;
  policy[Key::kFlowSteering].number = 0;
  policy[Key::kPeers] = {.addresses = Complement(RangeSet<verbs::Gid>()),
                         .numbers = Complement(RangeSet<uint64_t>())};
  return {Layer::Kind::kCut, "", std::move(policy)};
}

}  // namespace

RangeSet<verbs::Gid> AllBut(const RangeSet<verbs::Gid>& addresses) { return Complement(addresses); }

absl::StatusOr<Value> ParseCutPeers(const std::vector<std::string>& entries) {
  if (entries.empty()) return Value{.unbounded = true};
  Draft draft;
  for (const std::string& entry : entries) {
    const std::string plain = absl::AsciiStrToLower(absl::StripAsciiWhitespace(entry));
    if (plain == kSelfPeers || NamesOwners(plain) ||
        !TypeOf(Key::kPeers).read(RowOf(Key::kPeers), plain, draft).ok()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "\"", Printable(entry), "\" is no peer; write an address, a prefix, lid:N or host:NAME"));
    }
  }
  Policy policy;
  policy[Key::kPeers] = std::move(draft).Finish();
  if (absl::Status status = ResolvePeers(policy, std::nullopt); !status.ok()) return status;
  return policy[Key::kPeers];
}

PolicyFiles WithCut(PolicyFiles files, const Value& peers, const std::string& reason) {
  constexpr size_t kMostReasons = 10;
  std::vector<Layer> layers = files.layers.all();
  if (!IsCut(files.layers)) layers.insert(layers.begin(), CutLayer());
  Value& left = layers[0].policy[Key::kPeers];
  left.addresses.Intersect(Complement(peers.addresses));
  left.numbers.Intersect(Complement(peers.numbers));
  if (peers.unbounded) left = {};
  std::vector<Layer::Cut>& cuts = layers[0].cuts;
  if (!reason.empty()) cuts.push_back({peers, reason});
  if (cuts.size() > kMostReasons) cuts.erase(cuts.begin());
  files.layers = Layers(std::move(layers));
  ++files.generation;
  return files;
}

PolicyFiles WithoutCut(PolicyFiles files, const Value& peers) {
  ++files.generation;
  if (!IsCut(files.layers)) return files;
  std::vector<Layer> layers = files.layers.all();
  const auto lift = [&](Value& cut) {
    cut.addresses.Intersect(Complement(peers.addresses));
    cut.numbers.Intersect(Complement(peers.numbers));
    return peers.unbounded || (!cut.unbounded && cut.addresses.empty() && cut.numbers.empty());
  };
  for (Layer::Cut& cut : std::exchange(layers[0].cuts, {})) {
    if (!lift(cut.peers)) layers[0].cuts.push_back(std::move(cut));
  }
  Value& left = layers[0].policy[Key::kPeers];
  Value cut = {.addresses = Complement(left.addresses), .numbers = Complement(left.numbers)};
  const bool all_lifted = lift(cut);
  left = {.addresses = Complement(cut.addresses), .numbers = Complement(cut.numbers)};
  if (all_lifted) layers.erase(layers.begin());
  files.layers = Layers(std::move(layers));
  return files;
}

std::string ReasonOfCut(const Layer& cut, const Need& need) {
  const auto meets = [&](const Layer::Cut& one) {
    return need.key != Key::kPeers || one.peers.unbounded ||
           TypeOf(Key::kPeers).allows(one.peers, need);
  };
  const auto found = std::find_if(cut.cuts.rbegin(), cut.cuts.rend(), meets);
  return found == cut.cuts.rend() ? "" : found->reason;
}

}  // namespace rdmashim::policy
