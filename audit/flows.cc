#include "audit/flows.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "audit/logged_needs.h"
#include "audit/sorter.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "policy/identity.h"
#include "policy/types.h"

namespace rdmashim::audit {
namespace {

// Since 1970.
using Micros = uint64_t;
constexpr Micros kSecond = 1'000'000;
constexpr Micros kNever = INT64_MAX;
// By so much may two nodes' clocks differ.
constexpr Micros kLargestSkew = 60 * kSecond;
// An end whose broker was killed has no end record, and its QP's number comes round again.
constexpr Micros kLongestWaitForPeer = 3600 * kSecond;

std::optional<Micros> MicrosOf(const std::string& text) {
  // As the broker writes it. The library's parser would take a third of the time of reading a log.
  constexpr std::string_view kShape = "0000-00-00T00:00:00.000000Z";
  const auto fits = [](char letter, char shape) {
    return shape == '0' ? absl::ascii_isdigit(letter) : letter == shape;
  };
  const auto at = [&](size_t first, size_t size) {
    int number = 0;
    for (size_t i = first; i < first + size; ++i) number = 10 * number + (text[i] - '0');
    return number;
  };
  absl::Time time;
  if (std::ranges::equal(text, kShape, fits)) {
    const absl::CivilSecond civil(at(0, 4), at(5, 2), at(8, 2), at(11, 2), at(14, 2), at(17, 2));
    time = absl::FromUnixSeconds(civil - absl::CivilSecond(1970)) + absl::Microseconds(at(20, 6));
  } else if (!absl::ParseTime(absl::RFC3339_full, absl::StrReplaceAll(text, {{" ", "T"}}), &time,
                              nullptr)) {
    return std::nullopt;
  }
  const int64_t micros = absl::ToUnixMicros(time);
  return micros < 0 || micros > INT64_MAX / 2 ? std::nullopt : std::optional<Micros>(micros);
}

absl::Time TimeOf(Micros micros) { return absl::FromUnixMicros(static_cast<int64_t>(micros)); }

// One end's view of one connection.
struct Half {
  // Whether the other end can have seen the same connection so. `later` did not begin earlier.
  [[nodiscard]] bool Meets(const Half& later) const {
    return side != later.side &&
           later.began <= (ended == kNever ? began + kLongestWaitForPeer : ended + kLargestSkew);
  }

  Micros began;
  Micros ended;
  uint64_t side;
  bool cut;
  bool has_begin_record;
  std::string peer;
  std::string end;  // FlowEnd::kFields
};

// Four sorts join the records. Their rows are:
//   by connection: both ends' addresses and QPs, began, ended, side, cut, the peer, the end
//   by peer:       host, sandbox, a peer, and then 0 if flow records name it, or 1, began, ended,
//   the end by pair:       two ends, began, ended, Kind by time:       first, last, connections,
//   open, cut, two ends
class FlowSorter {
 public:
  FlowSorter(const FlowQuery& query, std::optional<policy::HostNames> hosts)
      : query_(query), hosts_(std::move(hosts)) {}

  bool Take(const Record& record) {
    const std::string_view event = record[Record::kEvent];
    if (event == "begin" || event == "end") return TakeHalf(record, event == "end");
    return !record.IsSummary() || TakeSummary(record);
  }

  absl::Status Visit(absl::FunctionRef<void(const Flow&)> visit) {
    RETURN_IF_ERROR(JoinHalves());
    RETURN_IF_ERROR(AddSummarizedPeers());
    RETURN_IF_ERROR(SumPairs());
    Flow flow;
    return by_time_.Drain([&](absl::string_view row, uint64_t /*count*/) {
      RowReader fields(row);
      flow.first = TimeOf(fields.Number());
      flow.last = TimeOf(fields.Number());
      for (uint64_t* count : {&flow.connections, &flow.open, &flow.cut}) *count = fields.Number();
      flow.joined = fields.Number() != 0;
      for (FlowEnd& end : flow.ends) {
        for (const Record::Text field : FlowEnd::kFields) {
          const absl::string_view text = fields.Text();
          end[field].assign(text.data(), text.size());
        }
      }
      if (!flow.joined) flow.ends[1][Record::kHost] = NodeOf(flow.ends[1][Record::kSource]);
      // The peer that was asked for comes second.
      const bool second_matches = query_.peers.Matches(flow.ends[1]);
      if (!second_matches && !query_.peers.Matches(flow.ends[0])) return;
      if (!second_matches && flow.joined) std::swap(flow.ends[0], flow.ends[1]);
      visit(flow);
    });
  }

 private:
  enum Kind : uint8_t { kClosed, kOpen, kCut, kSummarized };
  static constexpr size_t kFieldsOfEnd = FlowEnd::kFields.size();

  static Row& AddEnd(Row& row, const Record& record) {
    for (const Record::Text field : FlowEnd::kFields) row.Add(record[field]);
    return row;
  }

  void NoteAddress(const std::string& address, const std::string& host) {
    constexpr size_t kMostAddresses = size_t{1} << 17;
    constexpr size_t kLongest = 64;
    if (const auto known = nodes_.find(address); known != nodes_.end()) {
      if (known->second != host) known->second.clear();  // it has moved, or several have it
    } else if (nodes_.size() < kMostAddresses &&
               std::max(address.size(), host.size()) <= kLongest) {
      nodes_.emplace(address, host);
    }
  }

  [[nodiscard]] std::string NodeOf(const std::string& address) const {
    const auto known = nodes_.find(address);
    if (known != nodes_.end() && !known->second.empty()) return known->second;
    return hosts_ ? hosts_->NameOf(address) : "";
  }

  bool TakeHalf(const Record& record, bool is_end) {
    const std::string& source = record[Record::kSource];
    const std::string& peer = record[Record::kPeer];
    const std::optional<Micros> time = MicrosOf(record[Record::kTime]);
    const std::optional<Micros> began = is_end ? MicrosOf(record[Record::kBegan]) : time;
    if (!time || !began) return false;
    NoteAddress(source, record[Record::kHost]);
    if (!query_.peers.MayMatch(peer) && !query_.peers.MayMatch(source)) return true;
    by_peer_.Add(row_.Set(record[Record::kHost], record[Record::kSandbox], peer, uint64_t{0}));

    std::array ends = {
        std::pair<absl::string_view, uint64_t>(source, record[Record::kQp].value_or(0)),
        std::pair<absl::string_view, uint64_t>(peer, record[Record::kPeerQp].value_or(0))};
    const uint64_t side = ends[1] < ends[0] ? 1 : 0;
    // Without both numbers, as on iWARP, the other end's record cannot be told from a neighbour's.
    const bool can_join = record[Record::kQp] && record[Record::kPeerQp] && !source.empty();
    row_.Set(ends[side].first, ends[side].second, ends[1 - side].first, ends[1 - side].second,
             can_join ? "" : absl::string_view(record[Record::kSandbox]));
    const bool cut = std::string_view(record[Record::kReason]) == "cut";
    row_.Add(*began, is_end ? std::max(*time, *began) : kNever, side, uint64_t{cut}, peer);
    by_connection_.Add(AddEnd(row_, record));
    return true;
  }

  bool TakeSummary(const Record& record) {
    const std::optional<Micros> time = MicrosOf(record[Record::kTime]);
    const std::optional<Micros> began = MicrosOf(record[Record::kBegan]);
    if (!time || !began) return false;
    for (const Entry& entry : record.entries()) {
      const policy::Need& need = entry.need;
      if (entry.list != Entry::List::kNeeds || need.probe) continue;
      if (need.self || need.key == policy::Key::kSources)
        NoteAddress(entry.value, record[Record::kHost]);
      if (need.key != policy::Key::kPeers || !IsInSpan(*began, *time) ||
          !query_.peers.MayMatch(entry.value))
        continue;
      row_.Set(record[Record::kHost], record[Record::kSandbox], entry.value, uint64_t{1}, *began,
               *time);
      by_peer_.Add(AddEnd(row_, record));
    }
    return true;
  }

  [[nodiscard]] bool IsInSpan(Micros began, Micros ended) const {
    return TimeOf(began) <= query_.until && TimeOf(ended) >= query_.since;
  }

  // `far` is empty if only the far end's address is known.
  void AddPair(absl::string_view near, absl::string_view far, absl::string_view peer, Micros began,
               Micros ended, Kind kind) {
    if (!IsInSpan(began, ended)) return;
    const bool joined = !far.empty();
    row_.Set(uint64_t{joined}).Append(joined ? std::min(near, far) : near);
    if (joined) row_.Append(std::max(near, far));
    for (size_t i = 0; !joined && i < kFieldsOfEnd; ++i)
      row_.Add(FlowEnd::kFields[i] == Record::kSource ? peer : "");
    by_pair_.Add(row_.Add(began, kind == kOpen ? began : ended, kind));
  }

  // Takes the halves that have the same addresses and QP numbers, by the time at which they began.
  void PairHalves(std::vector<Half>& halves) {
    for (size_t i = 0; i < halves.size(); ++i) {
      const Half& one = halves[i];
      const Half* other =
          i + 1 < halves.size() && one.Meets(halves[i + 1]) ? &halves[i + 1] : nullptr;
      // Where the numbers are used again and a log is missing, the next half may suit it better.
      if (other != nullptr && i + 2 < halves.size() && other->Meets(halves[i + 2]) &&
          (one.ended == kNever || one.ended < other->began) &&
          halves[i + 2].began - other->began < other->began - one.began) {
        other = nullptr;
      }
      Micros ended = one.ended;
      if (other != nullptr) {
        ++i;
        // It carries nothing once either end has gone.
        ended = std::max(std::min(ended, other->ended), other->began);
      }
      const bool cut = one.cut || (other != nullptr && other->cut);
      AddPair(one.end, other == nullptr ? absl::string_view() : other->end, one.peer, one.began,
              ended,
              cut               ? kCut
              : ended == kNever ? kOpen
                                : kClosed);
    }
    halves.clear();
  }

  // A connection has a begin and an end record, whose times for its beginning differ a little.
  static bool TakeAsSame(Half& known, const Half& next) {
    const bool is_begin = next.ended == kNever;
    const bool same = known.ended == kNever ? !is_begin && next.began - known.began < kSecond
                      : is_begin            ? !known.has_begin_record && next.began <= known.ended
                                            : next.began == known.began;
    if (!same) return false;
    known.has_begin_record |= is_begin;
    if (!is_begin) std::tie(known.ended, known.cut) = std::tie(next.ended, next.cut);
    return true;
  }

  absl::Status JoinHalves() {
    std::string connection;
    std::vector<Half> halves;
    RETURN_IF_ERROR(by_connection_.Drain([&](absl::string_view row, uint64_t /*count*/) {
      constexpr size_t kMostHeld = 4096;
      RowReader fields(row);
      const absl::string_view next = fields.Fields(5);
      if (next != connection || halves.size() == kMostHeld) PairHalves(halves);
      connection.assign(next.data(), next.size());
      Half half = {fields.Number(),           fields.Number(), fields.Number(),
                   fields.Number() != 0,      false,           std::string(fields.Text()),
                   std::string(fields.rest())};
      half.has_begin_record = half.ended == kNever;
      const auto last = std::find_if(halves.rbegin(), halves.rend(),
                                     [&](const Half& known) { return known.side == half.side; });
      if (last == halves.rend() || last->end != half.end || !TakeAsSame(*last, half))
        halves.push_back(std::move(half));
    }));
    PairHalves(halves);
    return absl::OkStatus();
  }

  absl::Status AddSummarizedPeers() {
    std::string has_records;
    return by_peer_.Drain([&](absl::string_view row, uint64_t /*count*/) {
      RowReader fields(row);
      const absl::string_view talk = RowReader(row).Fields(3);
      fields.Fields(2);
      const absl::string_view peer = fields.Text();
      if (fields.Number() == 0) has_records.assign(talk.data(), talk.size());
      if (talk == has_records) return;
      const Micros began = fields.Number();
      const Micros ended = fields.Number();
      AddPair(fields.rest(), "", peer, began, ended, kSummarized);
    });
  }

  absl::Status SumPairs() {
    struct Sum {
      std::string pair;
      Micros first = 0;
      Micros last = 0;
      std::array<uint64_t, kSummarized + 1> counts{};
    } sum;
    const auto flush = [&] {
      if (sum.pair.empty()) return;
      const auto& [closed, open, cut, summarized] = sum.counts;
      by_time_.Add(row_.Set(sum.first, sum.last, closed + open + cut, open, cut).Append(sum.pair));
    };
    RETURN_IF_ERROR(by_pair_.Drain([&](absl::string_view row, uint64_t count) {
      RowReader fields(row);
      const absl::string_view pair = fields.Fields(1 + 2 * kFieldsOfEnd);
      const Micros began = fields.Number();
      if (pair != sum.pair) {
        flush();
        sum = {std::string(pair), began};
      }
      sum.last = std::max(sum.last, fields.Number());
      sum.counts.at(fields.Number()) += count;
    }));
    flush();
    return absl::OkStatus();
  }

  const FlowQuery& query_;
  const std::optional<policy::HostNames> hosts_;
  absl::flat_hash_map<std::string, std::string> nodes_;  // by the addresses that they have used
  Sorter by_connection_;
  Sorter by_peer_;
  Sorter by_pair_;
  Sorter by_time_;
  Row row_;
};

}  // namespace

absl::StatusOr<PeerFilter> PeerFilter::Parse(const std::vector<std::string>& entries) {
  PeerFilter filter;
  policy::Draft draft;
  for (const std::string& entry : entries) {
    const std::string plain = absl::AsciiStrToLower(absl::StripAsciiWhitespace(entry));
    if (plain == policy::kSelfPeers || policy::NamesOwners(plain) ||
        !policy::TypeOf(policy::Key::kPeers)
             .read(policy::RowOf(policy::Key::kPeers), plain, draft)
             .ok()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "\"", Printable(entry), "\" is no peer; write an address, a prefix, lid:N or host:NAME"));
    }
    if (!plain.starts_with(policy::kHostPeers)) continue;
    ASSIGN_OR_RETURN(const std::vector<std::string> names,
                     policy::ExpandHostList(plain.substr(policy::kHostPeers.size())));
    filter.nodes_.insert(names.begin(), names.end());
  }
  if (!entries.empty()) filter.addresses_ = std::move(draft).Finish();
  return filter;
}

bool PeerFilter::HasAddress(const std::string& address) const {
  policy::Need peer = {.key = policy::Key::kPeers};
  const policy::TypeRow& type = policy::TypeOf(peer.key);
  return addresses_.unbounded || (type.parse(address, peer) && type.allows(addresses_, peer));
}

bool PeerFilter::MayMatch(const std::string& address) const {
  return !nodes_.empty() || HasAddress(address);
}

bool PeerFilter::Matches(const FlowEnd& end) const {
  return HasAddress(end[Record::kSource]) ||
         std::ranges::any_of(NamesOfHost(end[Record::kHost]),
                             [&](const std::string& name) { return nodes_.contains(name); });
}

absl::StatusOr<Reading> VisitFlows(const FlowQuery& query,
                                   absl::FunctionRef<void(const Flow&)> visit) {
  ASSIGN_OR_RETURN(std::optional<policy::HostNames> hosts, ReadHostsIfAny(query.hosts));
  FlowSorter sorter(query, std::move(hosts));
  ASSIGN_OR_RETURN(Reading reading,
                   ReadLogs(query.logs, [&](const Record& record) { return sorter.Take(record); }));
  RETURN_IF_ERROR(sorter.Visit(visit));
  return reading;
}

absl::StatusOr<absl::Time> ParseMoment(const std::string& text, absl::Time now,
                                       absl::TimeZone zone) {
  std::string plain = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  const absl::CivilDay today = absl::ToCivilDay(now, zone);
  if (plain == "now") return now;
  if (plain == "today" || plain == "yesterday")
    return absl::FromCivil(today - (plain == "today" ? 0 : 1), zone);

  absl::string_view ago = absl::StripPrefix(absl::StripSuffix(plain, " ago"), "-");
  absl::Duration span;
  if (uint32_t days = 0;
      absl::EndsWith(ago, "d") && absl::SimpleAtoi(ago.substr(0, ago.size() - 1), &days))
    return now - int64_t{days} * absl::Hours(24);
  if (absl::ParseDuration(ago, &span) && span >= absl::ZeroDuration()) return now - span;

  absl::AsciiStrToUpper(&plain);
  if (absl::EndsWith(plain, " UTC")) plain.replace(plain.size() - 4, 4, "Z");
  // A year must come first and in full, or 05-01-26 would be taken for one.
  const bool has_year = plain.find_first_not_of("0123456789") == 4;
  for (const char* clock : {"", "T%H:%M", " %H:%M", "T%H:%M:%E*S", " %H:%M:%E*S"}) {
    for (const char* offset : {"", "%Ez", " %Ez"}) {
      absl::Time time;
      if (has_year &&
          absl::ParseTime(absl::StrCat("%Y-%m-%d", clock, offset), plain, zone, &time, nullptr))
        return time;
    }
  }
  return absl::InvalidArgumentError(
      absl::StrCat("\"", Printable(text),
                   "\" is no time; write one such as \"2026-01-05 09:12\", 2026-01-05T09:12:44Z, "
                   "yesterday, or 90m or 2d for so long ago"));
}

}  // namespace rdmashim::audit
