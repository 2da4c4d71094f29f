// The typed messages of the control protocol. They travel as MessagePack, in the frames of wire.h.
#pragma once

#include <map>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "control/connection.h"
#include "control/peers.h"
#include "control/snapshot.h"
#include "control/wire.h"
#include "host/nodes.h"
#include "policy/policy_file.h"
#include "protocol/handshake.h"

namespace rdmashim::control {

using Texts = std::vector<std::string>;

// From rdmashim-runtime, for a container that it is about to make.
struct Container {
  std::string folder{};  // the broker removes it at the end, unless `keeps_folder`
  bool keeps_folder = false;
  std::string name{};  // in its pod
  std::vector<host::HostNode> nodes{};
  Texts policies{};    // their names, from the top
  Texts objections{};  // why it could not be confined; it may then only be observed

  RDMASHIM_FIELDS(folder, keeps_folder, name, nodes, policies, objections)
};

// The answer: what the edits of the container's bundle depend on.
struct Plan {
  std::vector<protocol::NodePattern> guarded{};
  std::vector<host::HostNode> shown{};
  Texts hidden_folders{};
  std::string command{};  // rdmashim-runtime, of the broker's build
  std::string installed_shim{};
  std::string audit_file{};
  Texts warnings{};
  bool observes = false;

  RDMASHIM_FIELDS(guarded, shown, hidden_folders, command, installed_shim, audit_file, warnings,
                  observes)
};

struct StatusRequest {
  bool with_traffic = false;

  RDMASHIM_FIELDS(with_traffic)
};

// The sums of some connections. A rate is known if that of any of them is.
struct Traffic {
  void Add(const Traffic& more);

  uint64_t connections = 0;
  std::optional<uint64_t> sent_per_second{};
  std::optional<uint64_t> received_per_second{};
  uint64_t stalled = 0;

  RDMASHIM_FIELDS(connections, sent_per_second, received_per_second, stalled)
};

struct LayerSummary {
  std::string kind;
  std::string file;
  std::string hash;
  std::string mode;

  RDMASHIM_FIELDS(kind, file, hash, mode)
};
// From the top, as `status` and `check` give them.
std::vector<LayerSummary> Summarize(const policy::Layers& layers);
Json ToJson(const std::vector<LayerSummary>& layers);

struct Status {
  struct Use {
    std::string resource;
    uint64_t used = 0;
    std::optional<uint64_t> limit{};

    RDMASHIM_FIELDS(resource, used, limit)
  };
  struct Record {
    static Record OfChange(const Json& change);
    static Record OfRefusal(const Json& refusal);

    std::string json;  // as in the audit log
    std::string line;  // for people

    RDMASHIM_FIELDS(json, line)
  };

  void AddTraffic(const std::vector<Connection>& connections);

  pid_t pid = 0;
  std::string program{};
  LayerSummary policy{};  // the one by which records name the sandbox's
  std::vector<LayerSummary> layers{};
  uint64_t generation = 0;
  Texts cut_reasons{};
  std::vector<Record> changes{};
  Texts containers{};
  Texts devices{};
  std::vector<unsigned> gpus{};
  uint64_t rdma_processes = 0;
  std::vector<Use> uses{};
  std::map<std::string, uint64_t> refusals{};  // by rule
  std::vector<Record> recent_refusals{};
  uint64_t audit_records_lost = 0;

  // Only `with_traffic`.
  std::map<std::string, Traffic> traffic_by_peer{};
  std::map<std::string, uint64_t> qps_by_state{};
  std::vector<Meter> meters{};  // each for all its processes
  std::string activity = kActivities[0];
  std::string fallback{};        // the name of a Cause, if it does without RDMA or GPUDirect
  std::string fallback_after{};  // and that of the first command that has failed
  uint64_t cost_us = 0;          // of this answer, by which `top` paces itself

  RDMASHIM_FIELDS(pid, program, policy, layers, generation, cut_reasons, changes, containers,
                  devices, gpus, rdma_processes, uses, refusals, recent_refusals,
                  audit_records_lost, traffic_by_peer, qps_by_state, meters, activity, fallback,
                  fallback_after, cost_us)
};

struct ConnectionsRequest {
  static constexpr uint32_t kLongestIntervalMs = 60'000;

  uint32_t interval_ms = 0;  // over which rates are measured

  RDMASHIM_FIELDS(interval_ms)
};
using Connections = std::vector<Connection>;
struct Measured {
  Connections connections{};
  std::vector<Meter> meters{};

  RDMASHIM_FIELDS(connections, meters)
};

struct ChangeRequest {
  enum class Action : uint8_t { kApply, kCut, kUncut, kCount };
  static constexpr std::array<const char*, 3> kEvents = {"apply", "cut", "uncut"};
  static constexpr size_t kLongestReason = 200;

  Action action = Action::kApply;
  std::optional<policy::PolicyText> own{};  // for kApply
  Texts peers{};                            // for the others; empty for all
  std::string reason{};
  bool dry_run = false;
  bool keep = false;
  std::string asked_by{};  // for whom an agent relays it; only root is believed

  RDMASHIM_FIELDS(action, own, peers, reason, dry_run, keep, asked_by)
};

struct Changed {
  uint64_t generation = 0;
  Texts changed_files{};
  Texts unread_files{};  // the job's own, which only the caller can read again
  bool is_cut = false;   // afterwards
  Connections refused{};
  Texts not_taken_back{};
  Texts warnings{};
  Connections old_paths{};  // that keep values which [rdma.set] would now change

  RDMASHIM_FIELDS(generation, changed_files, unread_files, is_cut, refused, not_taken_back,
                  warnings, old_paths)
};

using Message =
    std::variant<Container, Plan, StatusRequest, Status, ConnectionsRequest, Measured,
                 SnapshotRequest, Snapshot, ChangeRequest, Changed, AnnouncementRequest,
                 Announcement, Question, Owners, SetPeers, Yield, DropReservations, HasQp, Done>;

// The index in Message of a request's answer: the type that follows it, or else Done.
inline size_t AnswerTo(const Message& request) {
  const bool is_paired = request.index() < Message(SetPeers()).index() && request.index() % 2 == 0;
  return is_paired ? request.index() + 1 : std::variant_size_v<Message> - 1;
}

inline constexpr size_t kMostMessageBytes = size_t{64} << 20;

std::string Encode(const Message& message);
// Nothing if it is malformed.
std::optional<Message> Decode(std::string_view bytes);

// Sends the next frame of an encoded message, and takes that off `rest`.
bool SendPart(int link, std::string_view& rest);

// These two block. `frame` is the message's first. A kError comes back as the status.
bool SendMessage(int link, const Message& message);
absl::StatusOr<Message> ReceiveMessage(int link, Frame& frame);

// The last frame on a link.
void SendError(int link, const absl::Status& status);

}  // namespace rdmashim::control
