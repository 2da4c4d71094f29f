#include "control/connection.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "base/json_integer.h"

namespace rdmashim::control {
namespace {

// In the order in which they travel. A new one goes last.
template <typename One>
auto FieldsOf(One& one) {
  return std::tie(one.pid, one.program, one.rank, one.container, one.device, one.qp, one.type,
                  one.state, one.source, one.peer, one.peer_qp, one.age_seconds,
                  one.sent_per_second, one.received_per_second, one.stalled, one.rule);
}
constexpr size_t kFields = std::tuple_size_v<decltype(FieldsOf(std::declval<Connection&>()))>;

// Visits each field of the two, with the letter that names it.
template <typename One, typename Other, typename Visitor>
void ForEachField(One& one, Other& other, Visitor visit) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...> /*all*/) {
    (visit(static_cast<char>('a' + kIndex), std::get<kIndex>(FieldsOf(one)),
           std::get<kIndex>(FieldsOf(other))),
     ...);
  }(std::make_index_sequence<kFields>());
}

struct Packer {
  void Add(uint64_t number) {
    std::array<char, 20> digits;
    rows.append(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
  }
  void Add(const std::string& text) {
    const auto [found, fresh] = indexes.try_emplace(text, texts.size());
    if (fresh) texts.push_back(text);
    Add(found->second);
  }
  template <typename T>
  void Add(const std::optional<T>& value) {
    if (value) Add(static_cast<uint64_t>(*value));
  }

  absl::flat_hash_map<std::string, uint64_t> indexes;
  Json::array_t texts;
  std::string rows;
};

struct Unpacker {
  // Nothing if no digit follows.
  std::optional<uint64_t> TakeNumber() {
    uint64_t number = 0;
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), number);
    if (error != std::errc()) return std::nullopt;
    rest.remove_prefix(static_cast<size_t>(end - rest.data()));
    return number;
  }
  void Take(std::string& text) { texts.at(TakeNumber().value_or(SIZE_MAX)).get_to(text); }
  template <typename T>
  void Take(T& number) {
    number = static_cast<T>(TakeNumber().value_or(0));
  }
  template <typename T>
  void Take(std::optional<T>& value) {
    const std::optional<uint64_t> number = TakeNumber();
    value = number ? std::optional(static_cast<T>(*number)) : std::nullopt;
  }

  const Json& texts;
  std::string_view rest;
};

void Unpack(const Json& json, uint64_t& value) { value = IntegerIn<uint64_t>(json, "a figure"); }
void Unpack(const Json& json, std::optional<uint64_t>& value) {
  if (!json.is_null()) Unpack(json, value.emplace());
}

void AddRate(std::optional<uint64_t>& sum, const std::optional<uint64_t>& more) {
  if (more) sum = sum.value_or(0) + *more;
}

}  // namespace

Json PackConnections(const std::vector<Connection>& connections) {
  Packer packer;
  const Connection none;
  const Connection* last = &none;
  for (const Connection& one : connections) {
    ForEachField(one, *std::exchange(last, &one),
                 [&](char letter, const auto& field, const auto& before) {
                   if (field == before) return;
                   packer.rows += letter;
                   packer.Add(field);
                 });
    packer.rows += ';';
  }
  return {{"texts", std::move(packer.texts)}, {"rows", std::move(packer.rows)}};
}

std::vector<Connection> UnpackConnections(const Json& packed) {
  // A row that repeats long texts takes one byte, and any user can pose as a broker.
  constexpr size_t kMostRows = size_t{1} << 20;
  constexpr size_t kLongestText = 256;
  Json texts = packed.at("texts").get<Json::array_t>();
  for (Json& text : texts) text = text.get<std::string>().substr(0, kLongestText);
  Unpacker unpacker = {texts, packed.at("rows").get_ref<const std::string&>()};
  const size_t rows = std::min<size_t>(std::ranges::count(unpacker.rest, ';'), kMostRows);
  std::vector<Connection> connections;
  connections.reserve(rows);
  for (Connection next; connections.size() < rows; connections.push_back(next)) {
    ForEachField(next, next, [&](char letter, auto& field, auto& /*same*/) {
      if (unpacker.rest[0] != letter) return;
      unpacker.rest.remove_prefix(1);
      unpacker.Take(field);
    });
    unpacker.rest.remove_prefix(unpacker.rest.find(';') + 1);  // a later release's fields
  }
  return connections;
}

Traffic Traffic::FromJson(const Json& json) {
  Traffic traffic;
  Unpack(json.at("connections"), traffic.connections);
  Unpack(json.at("sent_per_second"), traffic.sent_per_second);
  Unpack(json.at("received_per_second"), traffic.received_per_second);
  Unpack(json.at("stalled"), traffic.stalled);
  return traffic;
}

Json Traffic::ToJson() const {
  return {{"connections", connections},
          {"sent_per_second", OrNull(sent_per_second)},
          {"received_per_second", OrNull(received_per_second)},
          {"stalled", stalled}};
}

void Traffic::Add(const Traffic& more) {
  connections += more.connections;
  AddRate(sent_per_second, more.sent_per_second);
  AddRate(received_per_second, more.received_per_second);
  stalled += more.stalled;
}

Json SumConnections(const std::vector<Connection>& connections) {
  Traffic all;
  std::map<std::string, Traffic> peers;
  std::map<std::string, uint64_t> states;
  for (const Connection& one : connections) {
    const Traffic own = {1, one.sent_per_second, one.received_per_second,
                         one.stalled.value_or(false) ? 1U : 0U};
    all.Add(own);
    peers[one.peer].Add(own);
    ++states[one.state];
  }
  Json sums = all.ToJson();
  for (const char* state : kQpStateNames) sums["states"][state] = states[state];
  Json& list = sums["peers"] = Json::array();
  for (const auto& [peer, traffic] : peers) {
    list.push_back(traffic.ToJson());
    list.back()["peer"] = peer;
  }
  return sums;
}

}  // namespace rdmashim::control
