#include "agent/leases/locator.h"

#include "absl/strings/str_cat.h"

namespace rdmashim::agent {

void Locator::Locate(const std::string& sandbox, const control::Address& address, bool afresh,
                     Done<Directory::Location> done) {
  constexpr absl::Duration kPatience = absl::Seconds(5);
  const Search search = {sandbox, address, afresh, loop_.Now() + kPatience, std::move(done)};
  loop_.Post(lifetime_.Guard([this, search] { Begin(search); }));
}

bool Locator::AnswerFromCache(const Search& search) const {
  if (search.afresh) return false;
  if (const Record* const known = sets_.Find(search.sandbox, search.address)) {
    if (!sets_.StateOf(search.sandbox).ok()) return false;
    search.done(Directory::Location{known->pod});
    return true;
  }
  const auto hint = hints_.find(search.address);
  if (hint == hints_.end()) return false;
  search.done(Directory::Location{.nodes = hint->second});
  return true;
}

void Locator::Begin(const Search& search) {
  if (AnswerFromCache(search)) return;
  const absl::Status state = sets_.StateOf(search.sandbox);
  if (!state.ok()) return Retry(search, state, absl::Milliseconds(100));

  const absl::Duration each = absl::Seconds(1) / kReadsEachSecond;
  const absl::Time now = loop_.Now();
  absl::Time& turn = next_turn_.try_emplace(search.sandbox, absl::InfinitePast()).first->second;
  turn = std::max(turn, now - each * (kReadsAtOnce - 1));
  if (turn - now > each * kMostWaitingReads) {
    return search.done(absl::ResourceExhaustedError(
        absl::StrCat("the pod is asking for over ", kMostWaitingReads,
                     " unknown addresses at once; connect to fewer at a time")));
  }
  const auto judge = [this, search](const absl::StatusOr<std::optional<Record>>& record) {
    if (!record.ok()) return Retry(search, record.status(), absl::Seconds(1));
    Judge(search, record->value_or(Record()), 0);
  };
  loop_.After(std::max(std::exchange(turn, turn + each) - now, absl::ZeroDuration()),
              lifetime_.Guard([this, judge, search] {
                if (!AnswerFromCache(search)) Read(search.address, judge);
              }));
}

void Locator::Retry(const Search& search, const absl::Status& why, absl::Duration pause) {
  if (loop_.Now() + pause < search.deadline)
    return loop_.After(pause, lifetime_.Guard([this, search] { Begin(search); }));
  search.done(absl::UnavailableError(absl::StrCat("the agent cannot learn from Kubernetes who has ",
                                                  search.address.Text(), ": ", why.message())));
}

// A read that is already under way may be older than the pod that is sought.
void Locator::Read(const control::Address& address, OnRead done) {
  const auto [at, is_first] = reads_.try_emplace(address);
  at->second.push_back(std::move(done));
  if (is_first) loop_.Post(lifetime_.Guard([this, address] { Send(address); }));
}

void Locator::Send(const control::Address& address) {
  const std::vector<OnRead> waiting = std::exchange(reads_.at(address), {});
  if (waiting.empty()) return void(reads_.erase(address));
  const auto answered = [this, address, waiting](const absl::StatusOr<nlohmann::json>& lease) {
    absl::StatusOr<std::optional<Record>> record = std::optional<Record>();
    if (lease.ok()) record = Record::Of(*lease);
    if (!lease.ok() && !absl::IsNotFound(lease.status())) record = lease.status();
    const bool was_known = record.ok() && hints_.erase(address) != 0;
    if (record.ok() && *record && (*record)->IsShared()) {
      Remember(**record);
      // A job on the nodes' own addresses would otherwise cost a read for each pair of nodes.
      constexpr int kReadsBeforeAList = 128;
      if (!was_known && ++new_hints_ >= kReadsBeforeAList && loop_.Now() >= next_list_)
        ListNodes("");
    }
    for (const OnRead& done : waiting) done(record);
    Send(address);
  };
  api_.Call("GET", paths_.Of(address), {}, lifetime_.Guard(answered));
}

// A pod is given out only once the watch has shown it too. So its withdrawal is sure to follow,
// however the read and the watch overtake each other.
void Locator::Judge(const Search& search, const Record& record, int looks) {
  Directory::Location location;
  if (record.IsShared()) {
    for (const RecordedNode& node : record.nodes)
      location.nodes.push_back({node.name, node.endpoint});
    return search.done(location);
  }
  if (const absl::Status state = sets_.StateOf(search.sandbox); !state.ok())
    return Retry(search, state, absl::Milliseconds(100));
  if (!record.pod || !sets_.Covers(search.sandbox, *record.pod)) return search.done(location);
  const Record* const known = sets_.Find(search.sandbox, search.address);
  if (known != nullptr && known->pod == record.pod)
    return search.done(Directory::Location{known->pod});
  constexpr int kLooks = 8;  // half a second in all
  if (looks == kLooks)
    return Retry(search, absl::UnavailableError("its watch lags behind"), absl::ZeroDuration());
  loop_.After(absl::Milliseconds(2 << looks),
              lifetime_.Guard([this, search, record, looks] { Judge(search, record, looks + 1); }));
}

void Locator::Remember(const Record& record) {
  constexpr size_t kMostHints = 1 << 16;
  if (hints_.size() >= kMostHints) hints_.clear();
  std::vector<ClusterNode>& nodes = hints_[record.address] = {};
  for (const RecordedNode& node : record.nodes) nodes.push_back({node.name, node.endpoint});
}

void Locator::ListNodes(const std::string& token) {
  new_hints_ = 0;
  next_list_ = loop_.Now() + absl::Minutes(1);
  const auto listed = [this](const absl::StatusOr<nlohmann::json>& page) {
    if (!page.ok()) return;  // single reads still find them
    for (const nlohmann::json& lease : MemberAt(*page, {"items"})) {
      if (const auto record = Record::Of(lease); record && record->IsShared()) Remember(*record);
    }
    if (const std::string next = TextAt(*page, {"metadata", "continue"}); !next.empty())
      ListNodes(next);
  };
  api_.Call("GET", absl::StrCat(paths_.Selected(kAddressLabel), "=node&limit=500&continue=", token),
            {}, lifetime_.Guard(listed));
}

}  // namespace rdmashim::agent
