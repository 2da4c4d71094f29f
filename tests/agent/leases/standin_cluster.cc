#include "tests/agent/leases/standin_cluster.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "agent/leases/record.h"

namespace rdmashim::test {
namespace {

using agent::MemberAt;
using agent::TextAt;
using nlohmann::json;

std::string Parameter(const std::string& path, const std::string& name) {
  const size_t at = path.find(name + "=");
  if (at == path.npos) return "";
  const size_t begin = at + name.size() + 1;
  return path.substr(begin, path.find('&', begin) - begin);
}

std::string SelectorOf(const std::string& path) {
  const size_t begin = path.find('?') + 1;
  return path.substr(begin, path.find('&') - begin);
}

bool IsOfPeers(const std::string& selector) {
  return absl::StrContains(selector, ".job=") || absl::StrContains(selector, ".namespace=");
}

std::string PodPath(const std::string& space, const std::string& name) {
  return absl::StrCat("/api/v1/namespaces/", space, "/pods/", name);
}

}  // namespace

void VirtualLoop::After(absl::Duration delay, std::function<void()> callback) {
  due_.emplace(now_ + std::max(delay, absl::ZeroDuration()), std::move(callback));
}

void VirtualLoop::Run(absl::Duration length) {
  const absl::Time end = now_ + length;
  while (!due_.empty() && due_.begin()->first <= end) {
    const auto next = due_.extract(due_.begin());
    now_ = next.key();
    next.mapped()();
  }
  now_ = end;
}

Traffic& Traffic::operator+=(const Traffic& other) {
  for (int64_t Traffic::*const count :
       {&Traffic::reads, &Traffic::lists, &Traffic::writes, &Traffic::watches, &Traffic::objects,
        &Traffic::events, &Traffic::bytes})
    this->*count += other.*count;
  return *this;
}

void StandInCluster::Client::Call(const std::string& method, const std::string& path, json body,
                                  agent::Done<json> done) {
  cluster_.loop_.After(kLatency, [=, this, body = std::move(body), done = std::move(done)] {
    absl::StatusOr<std::string> text = absl::UnavailableError("no answer from the API server");
    if (!is_cut_ && !cluster_.is_down_) text = cluster_.Serve(*this, method, path, body);
    traffic.bytes += std::ssize(text.value_or(""));
    loop_.After(is_cut_ ? absl::Seconds(9) : kLatency + answer_lag, [done, text = std::move(text)] {
      text.ok() ? done(json::parse(*text)) : done(text.status());
    });
  });
}

std::shared_ptr<void> StandInCluster::Client::Watch(const std::string& path, Watcher watcher) {
  const auto stream = std::make_shared<Stream>(Stream{*this, SelectorOf(path), std::move(watcher)});
  cluster_.loop_.After(kLatency, [this, stream, path] { cluster_.Open(stream, path); });
  return {stream.get(), [this, stream](void* /*itself*/) {
            stream->is_wanted = false;
            cluster_.streams_[stream->selector].erase(stream);
          }};
}

void StandInCluster::Client::SetCut(bool is_cut) {
  is_cut_ = is_cut;
  for (const auto& stream : cluster_.Streams()) {
    if (is_cut && &stream->client == this) cluster_.End(stream, absl::UnavailableError("silence"));
  }
}

absl::StatusOr<std::string> StandInCluster::Serve(Client& client, const std::string& method,
                                                  const std::string& path, const json& body) {
  if (absl::StrContains(path, '?')) return List(client, path);
  ++(method == "GET" ? client.traffic.reads : client.traffic.writes);
  if (!body.is_null()) client.traffic.bytes += std::ssize(body.dump());
  const std::string own = method == "POST" ? path + "/" + TextAt(body, {"metadata", "name"}) : path;
  const auto found = objects_.find(own);
  if (method == "POST" && found != objects_.end()) return absl::AlreadyExistsError(own);
  if (method != "POST" && found == objects_.end())
    return method == "PUT" ? absl::AbortedError(own) : absl::NotFoundError(own);
  if (method == "GET") return found->second->text;
  const json& expected = MemberAt(body, {method == "PUT" ? "metadata" : "preconditions"});
  if (method != "POST" &&
      (TextAt(expected, {"uid"}) != found->second->uid ||
       TextAt(expected, {"resourceVersion"}) != absl::StrCat(found->second->version)))
    return absl::AbortedError(own);
  if (method == "DELETE") return Delete(own), "{}";
  json lease = body;
  lease["metadata"].update(further_lease_metadata);
  Put(own, std::move(lease));
  return objects_.at(own)->text;
}

std::string StandInCluster::List(Client& client, const std::string& path) {
  ++client.traffic.lists;
  std::pair<int64_t, std::vector<Held>> left = {version_, {}};
  if (const std::string token = Parameter(path, "continue"); !token.empty()) {
    left = std::move(unfinished_lists_.extract(token).mapped());
  } else {
    for (const auto& [name, object] : selected_[SelectorOf(path)]) left.second.push_back(object);
  }
  const bool is_sent = !client.discards_peers || !IsOfPeers(path);
  std::string items;
  for (size_t count = 0; count < longest_page && !left.second.empty(); ++count) {
    const std::string& text = left.second.back()->text;
    if (is_sent) absl::StrAppend(&items, items.empty() ? "" : ",", text);
    client.traffic.bytes += is_sent ? 0 : std::ssize(text) + 1;
    ++client.traffic.objects;
    left.second.pop_back();
  }
  const std::string token = left.second.empty() ? "" : absl::StrCat(++tokens_);
  const int64_t version = left.first;
  if (!token.empty()) unfinished_lists_[token] = std::move(left);
  return absl::StrFormat(R"({"metadata":{"resourceVersion":"%d","continue":"%s"},"items":[%s]})",
                         version, token, items);
}

void StandInCluster::Open(const std::shared_ptr<Stream>& stream, const std::string& path) {
  if (!stream->is_wanted) return;
  if (is_down_ || stream->client.is_cut_) return End(stream, absl::UnavailableError("no answer"));
  ++stream->client.traffic.watches;
  Send(stream, [stream] { stream->watcher.opened(); });
  const int64_t from = std::stoll(Parameter(path, "resourceVersion"));
  if (from < oldest_version_) {
    const json gone = {{"type", "ERROR"}, {"object", {{"code", 410}, {"message", "too old"}}}};
    Send(stream, [stream, gone] { stream->watcher.event(gone); });
    return End(stream, absl::OkStatus());
  }
  streams_[stream->selector].insert(stream);
  for (auto change = std::ranges::upper_bound(history_, from, {}, &Change::version);
       change != history_.end(); ++change)
    Show(stream, *change);
  loop_.After(absl::Seconds(std::stoi(Parameter(path, "timeoutSeconds"))), [this, stream] {
    if (!stream->is_open || !stream->is_wanted) return;
    const json mark = {{"type", "BOOKMARK"},
                       {"object", {{"metadata", {{"resourceVersion", absl::StrCat(version_)}}}}}};
    if (!holds_events) Send(stream, [stream, mark] { stream->watcher.event(mark); });
    End(stream, absl::OkStatus());
  });
}

void StandInCluster::Send(const std::shared_ptr<Stream>& stream, std::function<void()> arrive) {
  Client& client = stream->client;
  const absl::Duration delay =
      client.is_cut_ ? agent::kLongestSilence : kLatency + client.watch_lag;
  stream->last_sent = std::max(stream->last_sent, loop_.Now() + delay);
  client.loop_.After(stream->last_sent - loop_.Now(), [stream, arrive = std::move(arrive)] {
    if (stream->is_wanted) arrive();
  });
}

void StandInCluster::End(const std::shared_ptr<Stream>& stream, const absl::Status& status) {
  stream->is_open = false;
  Send(stream, [stream, status] { stream->watcher.ended(status); });
  streams_[stream->selector].erase(stream);
}

// An object that no longer matches is shown as it was, with the change's version.
void StandInCluster::Show(const std::shared_ptr<Stream>& stream, const Change& change) {
  const bool matched = change.before && change.before->selectors.contains(stream->selector);
  const bool matches = change.now && change.now->selectors.contains(stream->selector);
  if (!matched && !matches) return;
  const char* const type = !matches ? "DELETED" : matched ? "MODIFIED" : "ADDED";
  const Held object = matches ? change.now : change.before;
  Traffic& traffic = stream->client.traffic;
  ++traffic.events;
  ++traffic.objects;
  traffic.bytes += std::ssize(object->text) + std::ssize(R"({"type":"ADDED","object":})");
  if (stream->client.discards_peers && IsOfPeers(stream->selector)) return;
  Send(stream, [stream, type, object, version = change.version] {
    json event = {{"type", type}, {"object", json::parse(object->text)}};
    event["object"]["metadata"]["resourceVersion"] = absl::StrCat(version);
    stream->watcher.event(event);
  });
}

void StandInCluster::Replace(const std::string& path, const Held& now) {
  const Change change = {version_, std::exchange(objects_[path], now), now};
  if (!now) objects_.erase(path);
  history_.push_back(change);
  std::set<std::string> selectors;
  for (const Held& object : {change.before, now}) {
    if (object) selectors.insert(object->selectors.begin(), object->selectors.end());
  }
  for (const std::string& selector : selectors) {
    selected_[selector].erase(path);
    if (now && now->selectors.contains(selector)) selected_[selector][path] = now;
    if (holds_events) continue;
    for (const auto& stream : streams_[selector]) Show(stream, change);
  }
}

void StandInCluster::Put(const std::string& path, json object) {
  const auto earlier = objects_.find(path);
  Object made = {"", ++version_, "", {}};
  made.uid = earlier != objects_.end()
                 ? earlier->second->uid
                 : absl::StrFormat("00000000-0000-4000-8000-%012d", made.version);
  object["metadata"]["uid"] = made.uid;
  object["metadata"]["resourceVersion"] = absl::StrCat(made.version);
  made.text = object.dump();
  if (absl::StrContains(path, "/pods/"))
    made.selectors = {"fieldSelector=spec.nodeName=" + TextAt(object, {"spec", "nodeName"})};
  for (const auto& label : MemberAt(object, {"metadata", "labels"}).items()) {
    if (!absl::StrContains(path, "/leases/")) break;
    made.selectors.insert("labelSelector=" + label.key());
    made.selectors.insert("labelSelector=" + label.key() + "=" + TextAt(label.value(), {}));
  }
  Replace(path, std::make_shared<Object>(std::move(made)));
}

void StandInCluster::Delete(const std::string& path) {
  ++version_;
  Replace(path, nullptr);
}

void StandInCluster::PutNode(const std::string& name) {
  Put("/api/v1/nodes/" + name, {{"further", std::string(further_node_bytes, 'x')}});
}

void StandInCluster::PutPod(const std::string& space, const std::string& name,
                            const std::string& node, const json& metadata,
                            const std::string& phase) {
  Put(PodPath(space, name), {{"metadata", metadata},
                             {"spec", {{"nodeName", node}}},
                             {"status", {{"phase", phase}}},
                             {"further", std::string(further_pod_bytes, 'x')}});
}

void StandInCluster::DeletePod(const std::string& space, const std::string& name) {
  Delete(PodPath(space, name));
}

std::vector<json> StandInCluster::Leases() const {
  std::vector<json> leases;
  for (const auto& [path, object] : objects_) {
    if (path.starts_with(agent::LeasePaths(kSpace).All()))
      leases.push_back(json::parse(object->text));
  }
  return leases;
}

std::vector<std::shared_ptr<StandInCluster::Stream>> StandInCluster::Streams() const {
  std::vector<std::shared_ptr<Stream>> all;
  for (const auto& [selector, some] : streams_) all.insert(all.end(), some.begin(), some.end());
  return all;
}

size_t StandInCluster::OpenWatches() const { return Streams().size(); }

void StandInCluster::SetDown(bool is_down) {
  is_down_ = is_down;
  oldest_version_ = version_;
  for (const auto& stream : Streams()) End(stream, absl::UnavailableError("connection reset"));
}

void StandInCluster::EndWatches(bool forget) {
  if (forget) oldest_version_ = version_;
  for (const auto& stream : Streams()) End(stream, absl::OkStatus());
}

control::Address AddressNumber(uint32_t number) {
  control::Address address = {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 10}};
  for (size_t byte = 15; byte > 12; --byte, number >>= 8)
    address.gid.at(byte) = static_cast<uint8_t>(number);
  return address;
}

control::Entry EntryOfPod(const std::string& space, const std::string& name,
                          const std::string& sandbox) {
  control::Entry entry;
  entry.owner = {{"namespace", space}, {"pod", name}};
  entry.sandbox = sandbox;
  entry.imposed = true;
  return entry;
}

}  // namespace rdmashim::test
