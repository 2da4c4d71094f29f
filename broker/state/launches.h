// The launches nested in a pod's containers or a job's steps, each with a policy of its own. A
// process can have only one seccomp listener, so a launch keeps that of the member which it is in,
// and its processes are told by their label.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "broker/session/process_labels.h"
#include "policy/layers.h"

namespace rdmashim::broker {

class Member;

struct Launch {
  std::shared_ptr<Member> root;  // whose listeners it uses
  uint64_t outer;                // the id of the launch that it is in, or 0
  std::string request;           // equal launches share one
  std::vector<policy::Layer> own_layers;
  size_t entries;  // in its lists, and in those of the launches around it
  std::shared_ptr<Member> member;
};

// Thread-safe.
class Launches {
 public:
  // For a sandbox, at one time. A cut compiles every launch anew, so these bound its time.
  static constexpr size_t kMost = 256;
  static constexpr size_t kMostEntries = size_t{1} << 18;

  explicit Launches(ProcessLabels& labels) : labels_(labels) {}

  // `root`, or the launch in it that the thread belongs to. Null if either has gone.
  std::shared_ptr<Member> MemberOf(pid_t thread, const std::shared_ptr<Member>& root);

  // Each comes after the one that it is in.
  std::vector<std::shared_ptr<const Launch>> In(const Member& root);

  // Puts the thread's process in a launch with these options; see Op::kNarrow. `is_waiting` says
  // whether the thread id is still the caller's.
  absl::Status Enter(pid_t thread, const std::shared_ptr<Member>& root, const std::string& request,
                     absl::FunctionRef<bool()> is_waiting);

  // Those whose container or step has ended.
  void ForgetOrphans();

 private:
  absl::StatusOr<std::shared_ptr<Member>> Add(const std::shared_ptr<Member>& root, Member& outer,
                                              const std::string& request, pid_t thread);
  void ForgetUnused();
  // Keeps a launch that `is_used`, or that something still refers to, and those around it.
  void KeepOnly(absl::FunctionRef<bool(const Launch&)> is_used);

  ProcessLabels& labels_;
  Mutex<LockRank::kCompiling> compiling_;  // only tenants wait for it
  Mutex<LockRank::kLaunches> mutex_;
  std::vector<std::shared_ptr<const Launch>> launches_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmashim::broker
