#include "broker/state/snapshot.h"

#include <sys/utsname.h>

#include "absl/strings/str_cat.h"
#include "audit/unobserved.h"
#include "broker/rdma/faults.h"
#include "broker/rdma/objects/look.h"
#include "broker/session/process_state.h"
#include "control/ended.h"
#include "diagnose/records.h"
#include "host/route.h"
#include "policy/values.h"

namespace rdmashim::broker {
namespace {

using control::Snapshot;

class SnapshotTaker {
 public:
  // What it has not reached within `budget` is listed without its state.
  SnapshotTaker(Member& member, Snapshot& snapshot, absl::Duration budget)
      : resources_(member.resources),
        generation_(member.Current()),
        deadline_(absl::Now() + budget),
        snapshot_(snapshot) {}

  void Take(const ContextFiles& files) && {
    std::vector<std::pair<std::shared_ptr<QpTable>, std::vector<std::pair<uint32_t, Qp>>>> tables;
    for (const std::shared_ptr<Session>& session : resources_.sessions.All()) {
      session->TakeNewQps(resources_.qps);
      const uint32_t index = IndexOf(*session->owner());
      snapshot_.processes[index].wait_status = session->WaitStatus();
    }
    for (const std::shared_ptr<QpTable>& table : resources_.qps.All())
      tables.emplace_back(table, table->All());
    // After the tables, so that a connection that ends meanwhile is in one of the two.
    past_ = resources_.history.Copy();
    for (auto& [table, qps] : tables) {
      for (auto& [handle, qp] : qps) AddOpen(*table, files, handle, qp);
    }
    for (const History::Ended& one : past_.ended) {
      const uint32_t process = IndexOf(past_.processes.at(one.process));
      if (one.path) AddConnected(process, *one.source, *one.path, one.qp);
      if (!one.path) AddUnconnected(process, one.source->device, one.qp);
    }
    for (const Snapshot::Failure& failure : past_.failures) IndexOf(failure.process);
    for (const Meters::Reading& one : resources_.meters.Read()) AddCount(one);
    for (Snapshot::Process& process : snapshot_.processes) Complete(process);
    snapshot_.lacks_ends = past_.has_forgotten;
  }

 private:
  uint32_t IndexOf(const Snapshot::Process& process) {
    const auto [found, is_new] =
        processes_.try_emplace({process.pid, process.began_ms}, snapshot_.processes.size());
    if (is_new) snapshot_.processes.push_back(process);
    return found->second;
  }
  uint32_t IndexOf(const Owner& owner) { return IndexOf(ProcessOf(owner)); }

  void Complete(Snapshot::Process& process) const {
    const auto known = past_.processes.find({process.pid, process.began_ms});
    if (known != past_.processes.end() && known->second.exited_ms) {
      process = known->second;
      return;
    }
    ReadState(process);
    if (process.state == control::ProcessState::kExited)
      process.exited_ms = absl::ToUnixMillis(absl::Now());
  }

  uint32_t IndexOf(const host::RdmaDevice& device, unsigned number) {
    const History::PortId id(device.name, number);
    const auto [found, is_new] = ports_.try_emplace(id, snapshot_.ports.size());
    if (!is_new) return found->second;
    const host::Port port(device, number);
    Snapshot::Port& shown = snapshot_.ports.emplace_back(Snapshot::Port{device.name, number});
    for (const auto& [index, gid] : UsableGids(context_, port))
      shown.addresses.push_back(policy::FormatAddress(gid));
    if (const auto lids = port.IsInfiniBand() ? port.AssignedLids() : std::nullopt) {
      for (uint32_t lid = lids->first; lid <= lids->second; ++lid)
        shown.addresses.push_back(absl::StrCat("lid:", lid));
    }
    if (const auto first = past_.first_counters.find(id); first != past_.first_counters.end())
      shown.counters = ReadCounters(port).Since(first->second);
    return found->second;
  }

  void AddConnected(uint32_t process, const Source& source, const verbs::Path& path,
                    const Snapshot::Qp& qp) {
    const uint32_t port = IndexOf(source.device, path.port);
    const auto [found, is_new] =
        paths_.try_emplace({port, path, source.gid}, snapshot_.paths.size());
    snapshot_.ends.push_back({process, port, found->second, qp});
    if (!is_new) return;
    Snapshot::Path& shown = snapshot_.paths.emplace_back(
        Snapshot::Path{path.sgid_index, source.Text(path), source.PeerText(path)});
    if (!HasTime()) return;
    shown.fault = FaultOfPath(context_, source.device, path, 0);
    if (source.is_infiniband) return;
    const host::Port of_path(source.device, path.port);
    shown.is_roce_v1 = of_path.IsRoceV1(path.sgid_index);
    shown.link_mtu = host::MtuOf(of_path.NetdevAt(path.sgid_index));
  }

  // QP numbers are the device's, so any of its ports will do.
  void AddUnconnected(uint32_t process, const host::RdmaDevice& device, const Snapshot::Qp& qp) {
    snapshot_.ends.push_back({process, IndexOf(device, 1), {}, qp});
  }

  void AddOpen(QpTable& table, const ContextFiles& files, uint32_t handle, Qp& qp) {
    if (qp.AwaitsPeer()) {
      const auto [thread, is_new] = held_up_.try_emplace(qp.thread);
      if (is_new && HasTime()) thread->second = IsHeldUp(qp.owner->identity.process, qp.thread);
      AddUnconnected(IndexOf(*qp.owner), table.device(), SnapshotOf(qp));
      snapshot_.ends.back().qp.is_held_up = thread->second;
    }
    if (!qp.IsConnected()) return;
    const SharedFd fd = HasTime() ? files.Of(table.channel()) : nullptr;
    if (Look look; fd && LookAtQp({fd->get(), table.vendor().driver}, handle, qp.firmware_number,
                                  table.vendor().live_psns, look) == 0)
      qp.last_look = look;
    AddConnected(IndexOf(*qp.owner), *qp.source, *qp.settings.path, SnapshotOf(qp));
  }

  void AddCount(const Meters::Reading& reading) {
    const control::Meter& meter = reading.meter;
    const auto process = reading.process ? processes_.find({meter.pid, reading.process->began_ms})
                                         : processes_.end();
    if (!meter.is_of_port && process == processes_.end()) return;
    const auto [port, is_new] = ports_.try_emplace({meter.device, meter.port}, ports_.size());
    if (is_new) snapshot_.ports.push_back({meter.device, meter.port});
    snapshot_.counts.push_back({meter.is_of_port ? std::nullopt : std::optional(process->second),
                                port->second, meter.total});
  }

  [[nodiscard]] bool HasTime() const { return absl::Now() < deadline_; }

  Resources& resources_;
  const std::shared_ptr<Generation> generation_;
  const NeedsContext& context_ = generation_->needs_context;
  const absl::Time deadline_;
  Snapshot& snapshot_;
  History::Past past_;
  std::map<pid_t, std::optional<bool>> held_up_;  // by thread
  std::map<History::ProcessId, uint32_t> processes_;
  std::map<History::PortId, uint32_t> ports_;
  std::map<std::tuple<uint32_t, verbs::Path, std::optional<verbs::Gid>>, uint32_t> paths_;
};

// An engine waits for the sandbox to end, and no process is left to take a file from.
void AddLastLooks(Member& member, Snapshot& snapshot) {
  const ContextFiles files(member.resources.ledger, [](pid_t /*process*/) { return false; });
  SnapshotTaker(member, snapshot, absl::Milliseconds(500)).Take(files);
}

}  // namespace

Snapshot OutlineOf(Sandbox& sandbox) {
  Resources& resources = sandbox.resources();
  utsname names{};
  uname(&names);
  Snapshot snapshot = {.host = names.nodename, .taken_ms = absl::ToUnixMillis(absl::Now())};
  std::ranges::move(resources.history.Failures(), std::back_inserter(snapshot.failures));
  const Json summary = sandbox.Summary();
  for (const Json& record : summary["recent_refusals"]) {
    if (auto refusal = diagnose::RefusalIn(record))
      snapshot.failures.push_back(*std::move(refusal));
  }
  for (const Json& change : sandbox.Changes()) {
    if (diagnose::MayHaveCut(change)) snapshot.cut = diagnose::CutText(change);
  }
  if (resources.nics_since_ms != 0) snapshot.nics_since_ms = resources.nics_since_ms;
  snapshot.has_used_rdma = resources.history.has_used_rdma();
  snapshot.has_opened_gpu = resources.given.Under(policy::Key::kGpuDevices) != 0;
  // Through nvidia-peermem, GPU memory is registered just as the host's is.
  if (const bool has = resources.given.Under(policy::Key::kDmabuf) != 0;
      has || !Exists("/sys/module/nvidia_peermem"))
    snapshot.has_registered_gpu_memory = has;
  return snapshot;
}

Snapshot SnapshotOf(Sandbox& sandbox) {
  Snapshot snapshot = OutlineOf(sandbox);
  SnapshotTaker(*sandbox.base(), snapshot, absl::Seconds(2)).Take(*sandbox.FindContextFiles());
  return snapshot;
}

void RecordEndings(Member& member) {
  if (!member.auditor->has_log()) return;
  Snapshot snapshot;
  AddLastLooks(member, snapshot);
  for (const auto& [process, fields] : diagnose::EndingRecordsOf(snapshot)) {
    member.auditor->RecordOther(diagnose::kEndingEvent,
                                {process.pid, process.program, process.rank}, fields);
  }
}

void KeepLastSnapshot(Sandbox& sandbox, const control::Ownership& ownership) {
  Snapshot snapshot = OutlineOf(sandbox);
  if (!sandbox.resources().history.HasHadProcesses() && snapshot.failures.empty() &&
      !snapshot.HasLongHadNics())
    return;
  AddLastLooks(*sandbox.base(), snapshot);
  std::string encoded = control::Encode(snapshot);
  for (size_t ends = snapshot.ends.size() + 1;
       encoded.size() > control::kMostBytesOfLastSnapshot && ends != 0;) {
    snapshot = diagnose::Abridged(snapshot, ends /= 2);
    encoded = control::Encode(snapshot);
  }
  // The job's stderr has gone.
  if (const absl::Status status = control::KeepLastSnapshot(sandbox.id(), ownership, encoded);
      !status.ok())
    audit::ReportToSyslog(absl::StrCat("sandbox ", sandbox.id(), ": ", status.message()));
}

}  // namespace rdmashim::broker
