#include "audit/connection.h"

#include <map>

#include "base/json_integer.h"

namespace rdmashim::audit {
namespace {

// In the order in which they travel. A new one goes last.
template <typename One, typename Visitor>
void ForEachField(One& one, Visitor visit) {
  std::apply([&](auto&... field) { (visit(field), ...); },
             std::tie(one.pid, one.program, one.rank, one.container, one.device, one.qp, one.type,
                      one.state, one.source, one.peer, one.peer_qp, one.age_seconds,
                      one.sent_per_second, one.received_per_second, one.stalled, one.rule));
}

template <typename T>
Json Packed(const T& value) {
  return value;
}
template <typename T>
Json Packed(const std::optional<T>& value) {
  return OrNull(value);
}

template <typename T>
void Unpack(const Json& json, T& value) {
  if constexpr (std::integral<T> && !std::same_as<T, bool>) {
    value = IntegerIn<T>(json, "a figure");
  } else {
    json.get_to(value);
  }
}
template <typename T>
void Unpack(const Json& json, std::optional<T>& value) {
  if (!json.is_null()) Unpack(json, value.emplace());
}

void AddRate(std::optional<uint64_t>& sum, const std::optional<uint64_t>& more) {
  if (more) sum = sum.value_or(0) + *more;
}

}  // namespace

Json PackConnections(const std::vector<Connection>& connections) {
  Json::array_t rows;
  for (const Connection& one : connections) {
    Json::array_t row;
    row.reserve(16);
    ForEachField(one, [&](const auto& field) { row.push_back(Packed(field)); });
    rows.emplace_back(std::move(row));
  }
  return rows;
}

std::vector<Connection> UnpackConnections(const Json& packed) {
  std::vector<Connection> connections;
  connections.reserve(packed.size());
  for (const Json& row : packed.get_ref<const Json::array_t&>()) {
    size_t next = 0;
    ForEachField(connections.emplace_back(), [&](auto& field) { Unpack(row.at(next++), field); });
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

}  // namespace rdmashim::audit
