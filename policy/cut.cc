#include "policy/cut.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/printable.h"
#include "policy/hosts.h"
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

absl::StatusOr<Value> ParseCutPeers(const std::vector<std::string>& entries) {
  if (entries.empty()) return Value{.unbounded = true};
  Draft draft;
  for (const std::string& entry : entries) {
    const std::string plain = absl::AsciiStrToLower(absl::StripAsciiWhitespace(entry));
    if (plain == "self" || plain == kJobPeers ||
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

PolicyFiles WithCut(PolicyFiles files, const Value& peers) {
  std::vector<Layer> layers = files.layers.all();
  if (layers[0].kind != Layer::Kind::kCut) layers.insert(layers.begin(), CutLayer());
  Value& left = layers[0].policy[Key::kPeers];
  left.addresses.Intersect(Complement(peers.addresses));
  left.numbers.Intersect(Complement(peers.numbers));
  if (peers.unbounded) left = {};
  files.layers = Layers(std::move(layers));
  ++files.generation;
  return files;
}

}  // namespace rdmashim::policy
