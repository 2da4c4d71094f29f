#include "diagnose/diagnose.h"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "diagnose/activity.h"
#include "diagnose/evidence.h"
#include "diagnose/notes.h"

namespace rdmashim::diagnose {
namespace {

using control::ProcessState;

class Diagnoser {
 public:
  explicit Diagnoser(const std::vector<Witness>& witnesses) : job_(witnesses) {
    for (const End& end : job_.ends) {
      if (end.path == nullptr) unconnected_.emplace(end.qp.number, &end);
    }
  }

  Diagnosis Run() && {
    AddFailures();
    AddStopped();
    AddSymptoms();
    DropConsequences();
    if (found_.empty()) AddFirstExit();
    if (found_.empty()) AddLaggard();
    AddFallbacks();
    std::ranges::sort(found_, {}, [](const Found& one) {
      return std::tuple(one.finding.fault.cause, one.time_ms, SIZE_MAX - one.finding.connections,
                        std::string_view(one.finding.fault.evidence));
    });
    Diagnosis diagnosis;
    bool blames_network = false;
    for (Found& one : found_) {
      if (one.process != nullptr && !one.is_of_port) blamed_.insert(one.process);
      const Cause cause = one.finding.fault.cause;
      blames_network |=
          one.is_of_port || (cause >= Cause::kNoSuchGid && cause <= Cause::kPsnMismatch);
      // A fault between two rails is none of a wrong index.
      if (std::string& remedy = one.finding.fault.remedy;
          (cause == Cause::kNoSuchGid || cause == Cause::kUnreachableGid) &&
          absl::StrContains(remedy, "GID") && !absl::StrContains(remedy, "rdma.set.gid"))
        remedy += "; or have rdma.set.gid choose for every library";
      diagnosis.findings.push_back(std::move(one.finding));
    }
    diagnosis.notes = NotesOn(job_, blamed_, unexplained_, blames_network);
    return diagnosis;
  }

 private:
  struct Found {
    Finding finding;
    const Process* process = nullptr;
    int64_t time_ms = INT64_MAX;  // when it came about, if that is known
    bool is_of_port = false;
  };

  Found& Add(control::Fault fault, const Witness& witness, const Process* process) {
    Found& found =
        found_.emplace_back(Found{{std::move(fault), witness.node, witness.sandbox}, process});
    if (process != nullptr) found.finding.process = process->now;
    return found;
  }

  [[nodiscard]] bool IsOvercome(const Job::Failure& one) const {
    const Process& process = *one.process;
    const bool has_connected_since = process.last_connect_ms > one.failure.failed_ms;
    return !process.is_current || (is_moving_ && !(process.has_ends && process.HasExited())) ||
           (has_connected_since && one.failure.fault.cause != Cause::kMemlock);
  }

  // The far end of a connect that has failed for the peer's GID, if only one QP can be that.
  [[nodiscard]] const End* FindGiver(const Job::Failure& one) const {
    const std::optional<uint32_t>& number = one.failure.fault.peer_qp;
    if (!number) return nullptr;
    const End* giver = nullptr;
    for (auto [end, last] = unconnected_.equal_range(*number); end != last; ++end) {
      if (end->second->process != one.process && std::exchange(giver, end->second) != nullptr)
        return nullptr;
    }
    return giver;
  }

  // Those of one cause and one remedy are one finding, about the process that had it first.
  void AddFailures() {
    std::map<std::pair<Cause, std::string>, std::vector<const Job::Failure*>> alike;
    for (const Job::Failure& one : job_.failures) {
      if (!IsOvercome(one))
        alike[{one.failure.fault.cause, one.failure.fault.remedy}].push_back(&one);
    }
    const auto time = [](const Job::Failure* one) {
      return one->failure.failed_ms - one->process->witness.skew_ms;
    };
    for (const auto& [kind, failures] : alike) {
      const Job::Failure& first = *std::ranges::min(failures, {}, time);
      std::set<const Process*> others;
      for (const Job::Failure* one : failures) others.insert(one->process);
      blamed_.insert(others.begin(), others.end());
      others.erase(first.process);
      control::Fault fault = first.failure.fault;
      fault.evidence = absl::StrCat("in ", first.process->Title(), ", ", fault.evidence);
      if (!others.empty())
        absl::StrAppend(&fault.evidence, ". The like has happened in ",
                        ListOf({others.begin(), others.end()}));
      const End* const giver = FindGiver(first);
      if (giver != nullptr) {
        fault = {fault.cause,
                 absl::StrCat(giver->process->Title(),
                              " has given out a GID that cannot be reached: ", fault.evidence),
                 absl::StrCat("give ", giver->process->Name(),
                              " the GID index of an address that its peers can reach; `ibv_devinfo "
                              "-v` lists them"),
                 true};
      }
      const Process& process = giver != nullptr ? *giver->process : *first.process;
      Found& found = Add(std::move(fault), process.witness, &process);
      found.finding.device = giver != nullptr ? giver->port->now.device : first.failure.device;
      found.time_ms = time(&first);
    }
  }

  void AddStopped() {
    Processes stopped;
    size_t alive = 0;
    for (const Process& one : job_.processes) {
      alive += one.HasExited() ? 0 : 1;
      // A tracer stops a process for a moment at each system call.
      if (IsStopped(one.now.state) &&
          (one.before == nullptr || one.now.state != ProcessState::kTraced ||
           (IsStopped(one.before->state) && one.before->cpu_ms == one.now.cpu_ms)))
        stopped.push_back(&one);
    }
    if (stopped.empty()) return;
    blamed_.insert(stopped.begin(), stopped.end());
    const Process& first =
        *std::ranges::min(stopped, {}, [](const Process* one) { return one->now.rank; });
    if (stopped.size() == alive && alive > 1) {
      Add({Cause::kProcessStopped,
           absl::StrCat("all ", alive,
                        " processes that use RDMA are stopped, as in a job that is suspended"),
           "resume the job"},
          first.witness, nullptr);
      return;
    }
    constexpr auto kWords = std::to_array<std::pair<const char*, const char*>>(
        {{" is stopped", "continue it with `kill -CONT`, or find out what has stopped it"},
         {" is held by a debugger", "continue it there, or detach the debugger"},
         {" is frozen with its cgroup", "thaw it, as with `docker unpause`"}});
    const auto& [state, remedy] =
        kWords[static_cast<size_t>(first.now.state) - static_cast<size_t>(ProcessState::kStopped)];
    std::erase(stopped, &first);
    Add({Cause::kProcessStopped,
         absl::StrCat(first.Title(), state,
                      stopped.empty()
                          ? ""
                          : absl::StrCat(", and so ", stopped.size() == 1 ? "is " : "are ",
                                         ListOf(stopped))),
         remedy},
        first.witness, &first);
  }

  static const void* Culprit(const Symptom& symptom, const End& end) {
    if (symptom.sign == Symptom::Sign::kCut) return &end.port->witness;
    return symptom.IsOfPort() ? static_cast<const void*>(end.port) : end.process;
  }

  // Of two suspects, the one that has the same trouble with more others is at fault.
  static void ChooseSuspects(std::vector<Symptom>& symptoms) {
    absl::flat_hash_set<std::tuple<Cause, const void*, const void*>> pairs;
    absl::flat_hash_map<std::pair<Cause, const void*>, size_t> partners;
    for (const Symptom& one : symptoms) {
      if (one.other_suspect == nullptr) continue;
      const void* const ours = Culprit(one, *one.suspect);
      const void* const theirs = Culprit(one, *one.other_suspect);
      if (ours == theirs) continue;
      if (pairs.emplace(one.cause(), ours, theirs).second) ++partners[{one.cause(), ours}];
      if (pairs.emplace(one.cause(), theirs, ours).second) ++partners[{one.cause(), theirs}];
    }
    for (Symptom& one : symptoms) {
      const auto count = [&](const End* end) {
        return partners[{one.cause(), Culprit(one, *end)}];
      };
      if (one.other_suspect != nullptr && count(one.other_suspect) > count(one.suspect))
        std::swap(one.suspect, one.other_suspect);
    }
  }

  void AddSymptoms() {
    std::vector<Symptom> symptoms;
    for (const End& end : job_.ends) {
      const std::optional<Symptom> symptom = Examine(end, is_moving_);
      if (symptom && symptom->sign == Symptom::Sign::kUnexplained) {
        unexplained_.push_back(&end);
      } else if (symptom) {
        symptoms.push_back(*symptom);
      }
    }
    ChooseSuspects(symptoms);
    absl::flat_hash_map<std::pair<Cause, const void*>, size_t> places;
    for (const Symptom& one : symptoms) {
      const End& suspect = *one.suspect;
      const auto [place, is_new] =
          places.try_emplace({one.cause(), Culprit(one, suspect)}, found_.size());
      if (is_new) {
        Found& found = Add(Describe(one), suspect.port->witness, suspect.process);
        found.finding.device = suspect.port->now.device;
        found.is_of_port = one.IsOfPort();
        if (one.cause() == Cause::kPeerGone) found.time_ms = suspect.EndedAt().value_or(INT64_MAX);
      }
      Found& found = found_[place->second];
      ++found.finding.connections;
      if (found.process != suspect.process) found.finding.process.reset();
    }
  }

  // A rank that has gone or is not ready is no cause if something else has brought that about.
  void DropConsequences() {
    std::set<const Process*> explained = blamed_;
    int64_t first_gone = INT64_MAX;
    bool has_deeper_cause = false;
    bool has_own_fault = false;
    for (const Found& one : found_) {
      const Cause cause = one.finding.fault.cause;
      has_own_fault |= !one.finding.fault.may_be_peers && cause < Cause::kPacketLoss;
      if (cause == Cause::kPeerGone) first_gone = std::min(first_gone, one.time_ms);
      if (cause < Cause::kPeerGone && !one.is_of_port) explained.insert(one.process);
      has_deeper_cause |= cause < Cause::kPeerGone && cause != Cause::kProcessStopped;
    }
    std::erase_if(found_, [&](const Found& one) {
      const Cause cause = one.finding.fault.cause;
      if (one.finding.fault.may_be_peers) return has_own_fault;
      if (cause < Cause::kPeerGone || one.finding.connections == 0) return false;
      // A launcher ends the other ranks once one has failed.
      return explained.contains(one.process) ||
             (cause == Cause::kPeerGone && (has_deeper_cause || one.time_ms > first_gone));
    });
  }

  // A launcher may end the others before any QP of theirs has failed.
  void AddFirstExit() {
    const auto exited = [](const Process* one) {
      return one->now.exited_ms.value_or(INT64_MAX / 2) - one->witness.skew_ms;
    };
    Processes ranks;
    for (const Process& one : job_.processes) {
      if (one.is_current && one.has_ends) ranks.push_back(&one);
    }
    if (ranks.size() < 2 || is_moving_ || !unexplained_.empty()) return;
    // Two nodes' clocks cannot order exits that are closer. One that a signal has ended then comes
    // before one that has called exit, as that may have seen the other go.
    constexpr int64_t kClockErrorMs = 50;
    std::ranges::partial_sort(ranks, ranks.begin() + 2, {}, [&](const Process* one) {
      return exited(one) + (WIFEXITED(one->now.wait_status.value_or(SIGKILL)) ? kClockErrorMs : 0);
    });
    const Process& first = *ranks[0];
    // Ranks that have all come to their ends may leave their QPs to the kernel, at about one time.
    constexpr int64_t kTogetherMs = 500;
    const int64_t lead = exited(ranks[1]) - exited(&first);
    // SIGTERM ends them all. The broker may miss which signal it was, but not that another rank has
    // had none.
    const bool has_failed = first.now.wait_status
                                ? first.now.wait_status != SIGTERM
                                : WIFEXITED(ranks[1]->now.wait_status.value_or(SIGTERM));
    if (!first.has_left_qps_open || first.now.wait_status == 0 || !ranks[1]->HasExited() ||
        (!has_failed && lead < kTogetherMs))
      return;
    Add({Cause::kPeerGone,
         absl::StrCat(first.Title(), " ", first.Exit(), ", ",
                      lead < kClockErrorMs ? "as early as" : absl::StrCat(lead, " ms before"),
                      " any other, and no QP had failed"),
         absl::StrCat("see the output of ", first.Name(), ", and dmesg on ", first.witness.node)},
        first.witness, &first);
  }

  // Before either end of a pair has sent, only what their threads do tells them apart.
  void AddLaggard() {
    constexpr int64_t kLongestExchangeMs = 2000;
    std::map<const Process*, const End*> laggards;
    std::set<const Process*> waiting;
    for (const auto& [number, end] : unconnected_) {
      if (end->before == nullptr || !end->qp.is_held_up ||
          end->port->witness.now.taken_ms - end->qp.began_ms < kLongestExchangeMs)
        continue;
      if (!*end->qp.is_held_up) {
        waiting.insert(end->process);
      } else if (end->before->is_held_up.value_or(false)) {
        laggards.emplace(end->process, end);
        if (end->suitor != nullptr) waiting.insert(end->suitor->process);
      }
    }
    for (const auto& [process, end] : laggards) waiting.erase(process);
    if (is_moving_ || laggards.size() != 1 || waiting.empty()) return;
    const auto& [process, end] = *laggards.begin();
    Add({Cause::kPeerNotReady,
         absl::StrCat(
             process->Title(), " has not connected QP ", end->qp.number,
             ", and the thread that has readied it neither runs nor waits for input, unlike ",
             ListOf({waiting.begin(), waiting.end()})),
         absl::StrCat("see where ", process->Name(), " is held up, with its output or a debugger")},
        process->witness, process)
        .finding.device = end->port->now.device;
  }

  void AddFallbacks() {
    std::map<std::string, std::vector<const Witness*>> by_job;
    for (const Witness& one : job_.witnesses) by_job[one.job].push_back(&one);
    for (const auto& [job, witnesses] : by_job) AddFallback(witnesses);
  }

  void AddFallback(const std::vector<const Witness*>& witnesses) {
    std::set<std::string> nodes;
    bool has_used_rdma = false;
    bool may_use_gpudirect = false;
    const Witness* first = nullptr;
    for (const Witness* one : witnesses) {
      if (one->now.HasLongHadNics()) nodes.insert(one->node);
      has_used_rdma |= one->now.has_used_rdma;
      may_use_gpudirect |= one->now.has_registered_gpu_memory.value_or(true);
    }
    const Cause cause = has_used_rdma ? Cause::kGpudirectUnused : Cause::kRdmaUnused;
    for (const Witness* one : witnesses) {
      if (first == nullptr && FallbackOf(one->now) == cause) first = one;
    }
    if (nodes.size() < 2 || first == nullptr || (has_used_rdma && may_use_gpudirect)) return;
    const auto failed = std::ranges::find_if(job_.failures, [&](const Job::Failure& one) {
      return one.process->witness.job == first->job;
    });
    const std::string earlier = failed == job_.failures.end()
                                    ? ""
                                    : absl::StrCat(". Earlier, in ", failed->process->Title(), ", ",
                                                   failed->failure.fault.evidence);
    const std::string job = first->job.empty() ? "the job" : "job " + first->job;
    if (cause == Cause::kRdmaUnused) {
      Add({cause,
           absl::StrCat(job, " has NICs on ", nodes.size(), " nodes and has connected no QP, so ",
                        "whatever it sends between them goes by TCP", earlier),
           "see why its library has passed the NICs over, as with NCCL_DEBUG=INFO or "
           "UCX_LOG_LEVEL=info"},
          *first, nullptr);
    } else {
      Add({cause,
           absl::StrCat(job, " uses GPUs and RDMA, and has registered no GPU memory, so its data ",
                        "is copied through the host's", earlier),
           "see `rdmashim check` for gpu.dmabuf and gpu.peermem, and `rdmashim topo` for how far "
           "each NIC is from its GPU"},
          *first, nullptr);
    }
  }

  const Job job_;
  const bool is_moving_ = std::ranges::any_of(job_.ends, &End::HasMoved);
  std::multimap<uint32_t, const End*> unconnected_;  // by number
  std::vector<Found> found_;
  std::set<const Process*> blamed_;
  std::vector<const End*> unexplained_;
};

}  // namespace

Diagnosis Diagnose(const std::vector<Witness>& witnesses) { return Diagnoser(witnesses).Run(); }

}  // namespace rdmashim::diagnose
