// A stand-in for the API server, in virtual time. It has what agent/leases relies on: versions and
// preconditions, one-term selectors, lists in pages, and watches that resume or get a 410.
#pragma once

#include <map>
#include <set>

#include "agent/leases/async_api.h"
#include "control/peers.h"
#include "control/registry.h"

namespace rdmashim::test {

class VirtualLoop : public agent::Loop {
 public:
  void Post(std::function<void()> callback) override { After({}, std::move(callback)); }
  void After(absl::Duration delay, std::function<void()> callback) override;
  void WhileReadable(int /*fd*/, std::function<bool()> /*callback*/) override { abort(); }
  void Offload(std::function<void()> /*work*/, std::function<void()> /*then*/) override { abort(); }
  [[nodiscard]] absl::Time Now() const override { return now_; }

  void Run(absl::Duration length);

 private:
  absl::Time now_ = absl::UnixEpoch();
  std::multimap<absl::Time, std::function<void()>> due_;
};

// What the server has done for one client.
struct Traffic {
  Traffic& operator+=(const Traffic& other);
  [[nodiscard]] int64_t Requests() const { return reads + lists + writes + watches; }

  int64_t reads = 0;
  int64_t lists = 0;  // pages
  int64_t writes = 0;
  int64_t watches = 0;
  int64_t objects = 0;  // in lists and in events
  int64_t events = 0;
  int64_t bytes = 0;  // of bodies, in both directions
};

class StandInCluster {
 public:
  static constexpr absl::Duration kLatency = absl::Milliseconds(1);  // each way
  static constexpr const char* kSpace = "system";

  // One agent's view. It must outlive the last run of the loop.
  class Client : public agent::AsyncApi {
   public:
    // Its callbacks come through `loop`, which runs on the cluster's.
    Client(StandInCluster& cluster, agent::Loop& loop) : cluster_(cluster), loop_(loop) {}

    void Call(const std::string& method, const std::string& path, nlohmann::json body,
              agent::Done<nlohmann::json> done) override;
    std::shared_ptr<void> Watch(const std::string& path, Watcher watcher) override;
    // Drops its packets, so its watches end only after kLongestSilence.
    void SetCut(bool is_cut);

    Traffic traffic;
    absl::Duration watch_lag;
    absl::Duration answer_lag;
    // Other pods' Leases are counted for it, but not sent, which saves a simulation their memory.
    bool discards_peers = false;

   private:
    friend class StandInCluster;
    StandInCluster& cluster_;
    agent::Loop& loop_;
    bool is_cut_ = false;
  };

  explicit StandInCluster(agent::Loop& loop) : loop_(loop) {}

  void PutNode(const std::string& name);
  // A pod that is there already keeps its uid.
  void PutPod(const std::string& space, const std::string& name, const std::string& node,
              const nlohmann::json& metadata, const std::string& phase = "Running");
  void DeletePod(const std::string& space, const std::string& name);
  // Any object, by its path.
  void Put(const std::string& path, nlohmann::json object);
  void Delete(const std::string& path);
  [[nodiscard]] std::vector<nlohmann::json> Leases() const;
  [[nodiscard]] size_t OpenWatches() const;

  // While it is down, each call fails at once. It comes back without its past events.
  void SetDown(bool is_down);
  // Ends each watch as a timeout does. With `forget`, what they had not been sent is lost.
  void EndWatches(bool forget);

  bool holds_events = false;  // they wait for the next watch
  size_t longest_page = 500;
  // What a real object has besides the fields that matter here.
  size_t further_pod_bytes = 0;
  size_t further_node_bytes = 0;
  nlohmann::json further_lease_metadata = nlohmann::json::object();

 private:
  struct Object {
    std::string uid;
    int64_t version;
    std::string text;
    std::set<std::string> selectors;  // that it matches, each with its query's key
  };
  using Held = std::shared_ptr<const Object>;
  struct Change {
    int64_t version;
    Held before;
    Held now;
  };
  struct Stream {
    Client& client;
    std::string selector;
    agent::AsyncApi::Watcher watcher;
    bool is_open = true;     // at the server
    bool is_wanted = true;   // by the client
    absl::Time last_sent{};  // so that nothing overtakes
  };

  absl::StatusOr<std::string> Serve(Client& client, const std::string& method,
                                    const std::string& path, const nlohmann::json& body);
  std::string List(Client& client, const std::string& path);
  void Open(const std::shared_ptr<Stream>& stream, const std::string& path);
  void Replace(const std::string& path, const Held& now);
  void Show(const std::shared_ptr<Stream>& stream, const Change& change);
  void Send(const std::shared_ptr<Stream>& stream, std::function<void()> arrive);
  void End(const std::shared_ptr<Stream>& stream, const absl::Status& status);
  [[nodiscard]] std::vector<std::shared_ptr<Stream>> Streams() const;

  agent::Loop& loop_;
  bool is_down_ = false;
  int64_t version_ = 1;
  int64_t oldest_version_ = 1;  // from which a watch can resume
  std::map<std::string, Held> objects_;
  std::map<std::string, std::map<std::string, Held>> selected_;
  std::map<std::string, std::set<std::shared_ptr<Stream>>> streams_;
  std::vector<Change> history_;
  std::map<std::string, std::pair<int64_t, std::vector<Held>>> unfinished_lists_;
  int tokens_ = 0;
};

// 10.0.0.0 plus `number`.
control::Address AddressNumber(uint32_t number);
// As rdmashim-runtime registers it.
control::Entry EntryOfPod(const std::string& space, const std::string& name,
                          const std::string& sandbox);

}  // namespace rdmashim::test
