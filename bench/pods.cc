// What it costs each agent, and the API server, when a cluster's pods all start in one second. The
// directories are the real ones. Their brokers and the API server are stand-ins, in virtual time.
// It exits 1 if a broker lacks a peer, or if an agent's work grows with anything but its own peers.
#include <malloc.h>

#include <deque>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "agent/leases/lease_directory.h"
#include "agent/leases/pacing.h"
#include "tests/agent/leases/standin_cluster.h"

namespace rdmashim::test {
namespace {

using nlohmann::json;

constexpr int kPodsOfANode = 8;
constexpr int kAgentsInFull = 20;  // the others' peers are counted, but not sent
constexpr uint32_t kFirstNodeAddress = 1 << 20;

struct Case {
  int nodes;
  int job_size;
  bool host_network = false;
};

absl::Duration CpuTime() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return absl::DurationFromTimespec(time);
}

// One node: its agent's loop, which it times, and its brokers, which count their peers.
struct SimulatedNode : agent::Loop, agent::Directory::Listener {
  SimulatedNode(StandInCluster& cluster, VirtualLoop& shared, const std::string& name, bool in_full)
      : shared(shared),
        api(cluster, *this),
        directory(agent::LeaseDirectory::Make(*this, api, {name, name + ":9478", "system"})) {
    api.discards_peers = !in_full;
    directory->Start(*this);
    directory->SetNeeded(true);
    directory->ForgetAllBut({});
  }

  void Post(std::function<void()> callback) override { After({}, std::move(callback)); }
  void After(absl::Duration delay, std::function<void()> callback) override {
    if (api.discards_peers) return shared.After(delay, std::move(callback));
    shared.After(delay, [this, callback = std::move(callback)] {
      cpu -= CpuTime();
      callback();
      cpu += CpuTime();
    });
  }
  void WhileReadable(int /*fd*/, std::function<bool()> /*callback*/) override { abort(); }
  void Offload(std::function<void()> /*work*/, std::function<void()> /*then*/) override { abort(); }
  [[nodiscard]] absl::Time Now() const override { return shared.Now(); }

  void IdentityChanged(const agent::Resident& /*local*/) override {}
  void AddressChanged(const std::string& /*local*/, const control::Address& /*address*/,
                      const std::optional<agent::Resident>& pod) override {
    peers += pod ? 1 : -1;
  }

  VirtualLoop& shared;
  StandInCluster::Client api;
  std::unique_ptr<agent::LeaseDirectory> directory;
  absl::Duration cpu;
  int64_t peers = 0;  // of all its brokers
};

class Simulation {
 public:
  explicit Simulation(Case what) : what_(what) {
    // A pod and a node of a usual size. The rest is what Kubernetes 1.34 adds to a Lease.
    cluster_.further_pod_bytes = cluster_.further_node_bytes = 10'000;
    cluster_.further_lease_metadata = {{"managedFields", std::string(600, 'x')}};
    for (int node = 0; node < what.nodes; ++node) {
      cluster_.PutNode(NodeOf(node));
      const bool in_full = node % (what.nodes / kAgentsInFull) == 0;
      nodes_.emplace_back(cluster_, loop_, NodeOf(node), in_full)
          .directory->SetNodeAddresses({AddressNumber(kFirstNodeAddress + node)});
    }
    Phase(absl::Seconds(1));
  }

  // Prints its row of each table, and returns the bytes of an agent.
  double Run(std::string& of_agent, std::string& of_server) {
    const int pods = what_.nodes * kPodsOfANode;
    for (int pod = 0; pod < pods; ++pod)
      loop_.After(absl::Milliseconds(agent::AnyBelow(1000)), [this, pod] { StartPod(pod); });
    const Totals start = Phase(absl::Seconds(15));
    Expect(admitted_ == pods, "a pod was not admitted");
    Expect(start.fewest_peers == kPodsOfANode * what_.job_size, "a broker lacks a peer");
    const size_t watches = cluster_.OpenWatches();
    const Traffic idle = Phase(absl::Hours(1)).all;
    const size_t heap = mallinfo2().uordblks;
    nodes_.front().directory.reset();
    const double memory = static_cast<double>(heap - mallinfo2().uordblks);

    const auto each = [&](int64_t count) { return static_cast<double>(count) / what_.nodes; };
    const std::string name = absl::StrFormat("| %d | %d%s |", what_.nodes, what_.job_size,
                                             what_.host_network ? ", hostNetwork" : "");
    const Traffic& all = start.all;
    absl::StrAppendFormat(&of_agent, "%s %d | %.0f | %.0f | %.2f MB | %.0f ms | %.2f MiB |\n", name,
                          std::min(pods, kPodsOfANode * what_.job_size), each(all.Requests()),
                          each(all.objects), each(all.bytes) / 1e6,
                          absl::ToDoubleMilliseconds(start.cpu), memory / (1 << 20));
    absl::StrAppendFormat(&of_server, "%s %d | %d | %d | %d | %d | %.0f MB | %.0f |\n", name,
                          all.writes, all.reads, all.lists, watches, all.events,
                          static_cast<double>(all.bytes) / 1e6,
                          static_cast<double>(idle.Requests()) / 3600);
    // Each peer comes once, as does each pod's own Lease and each state of the pod.
    Expect(each(all.objects) <= std::min(pods, kPodsOfANode * what_.job_size) + 6 * kPodsOfANode,
           "an agent was sent more than its peers");
    return each(all.bytes);
  }

  static void Expect(bool holds, const char* otherwise) {
    if (holds) return;
    std::cerr << "pods: " << otherwise << '\n';
    exit(1);
  }

 private:
  struct Totals {
    Traffic all{};
    absl::Duration cpu{};  // the mean of the agents that are simulated in full
    int64_t fewest_peers = INT64_MAX;
  };

  // A job's pods are on as many nodes as they can be, which gives each agent the most to follow.
  [[nodiscard]] std::string NodeOf(int pod) const {
    return absl::StrCat("node", pod % what_.nodes);
  }

  void StartPod(int pod) {
    const int job = pod / what_.job_size;
    const std::string space = absl::StrCat("tenant", job % 50);
    const std::string name = absl::StrCat("train-", job, "-", pod);
    const std::string uid = absl::StrFormat("00000000-0000-4000-9000-%012d", job);
    const json labels = {{"batch.kubernetes.io/controller-uid", uid},
                         {"batch.kubernetes.io/job-name", absl::StrCat("train-", job)},
                         {"batch.kubernetes.io/job-completion-index", absl::StrCat(pod)},
                         {"controller-uid", uid},
                         {"job-name", absl::StrCat("train-", job)}};
    for (const char* phase : {"Pending", "Pending", "Running", "Running"})
      cluster_.PutPod(space, name, NodeOf(pod), {{"labels", labels}}, phase);
    control::Announcement announcement = {absl::StrFormat("%016x", pod), {"job"}};
    if (!what_.host_network) announcement.addresses = {AddressNumber(pod)};
    nodes_[pod % what_.nodes].directory->Admit(EntryOfPod(space, name, announcement.sandbox),
                                               announcement, [this, pod](const auto& own) {
                                                 admitted_ += own.ok();
                                                 if (own.ok() && what_.host_network)
                                                   Connect(pod, own->sandbox, 0);
                                               });
  }

  // To the node of each of the job's pods in turn.
  void Connect(int pod, const std::string& sandbox, int rank) {
    if (rank == what_.job_size) return;
    const int peer = (pod / what_.job_size * what_.job_size) + rank;
    SimulatedNode& node = nodes_[pod % what_.nodes];
    node.directory->Locate(sandbox, AddressNumber(kFirstNodeAddress + (peer % what_.nodes)), false,
                           [=, this, &node](const auto& found) {
                             node.peers += found.ok() && found->nodes.size() == 1 &&
                                           found->nodes[0].name == NodeOf(peer);
                             Connect(pod, sandbox, rank + 1);
                           });
  }

  Totals Phase(absl::Duration length) {
    loop_.Run(length);
    Totals totals;
    int in_full = 0;
    for (SimulatedNode& node : nodes_) {
      totals.all += std::exchange(node.api.traffic, {});
      if (node.api.discards_peers) continue;
      ++in_full;
      totals.cpu += std::exchange(node.cpu, {});
      totals.fewest_peers = std::min(totals.fewest_peers, node.peers);
    }
    totals.cpu /= in_full;
    return totals;
  }

  const Case what_;
  VirtualLoop loop_;
  StandInCluster cluster_{loop_};
  std::deque<SimulatedNode> nodes_;
  int admitted_ = 0;
};

int Main() {
  std::string of_agent =
      "| Nodes | Pods in a job | Peers | Requests | Objects | Bytes | CPU | Memory |\n"
      "|---|---|---|---|---|---|---|---|\n";
  std::string of_server =
      "| Nodes | Pods in a job | Writes | Reads | Lists | Watches | Events | Bytes | Requests a "
      "second afterwards |\n|---|---|---|---|---|---|---|---|---|\n";
  const auto run = [&](Case what) { return Simulation(what).Run(of_agent, of_server); };
  for (const int job_size : {8, 64}) {
    const double small = run({200, job_size});
    Simulation::Expect(run({1000, job_size}) < 1.1 * small,
                       "an agent's work grows with the cluster");
  }
  run({1000, 8000});
  run({1000, 64, true});
  std::cout << "Each agent:\n\n" << of_agent << "\nThe API server:\n\n" << of_server;
  return 0;
}

}  // namespace
}  // namespace rdmashim::test

int main() {
  try {
    return rdmashim::test::Main();
  } catch (const std::exception& error) {
    std::cerr << "pods: " << error.what() << '\n';
    return 1;
  }
}
