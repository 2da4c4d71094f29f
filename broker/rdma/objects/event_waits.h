// The threads of one process that are in a blocking get_event of rdma_cm.
//
// To the program that is one system call, which holds its file whatever becomes of the fd. To the
// broker it is a wait and then a command, so the file is held here from the one to the other.
#pragma once

#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/mutex.h"
#include "broker/notify/listener.h"
#include "broker/notify/notification.h"
#include "broker/rdma/objects/device_file.h"

namespace rdmashim::broker {

// Thread-safe.
class EventWaits : public std::enable_shared_from_this<EventWaits> {
 public:
  explicit EventWaits(pid_t process) : process_(process) {}

  // Answers the call once an event is queued, and occupies no thread meanwhile. A signal interrupts
  // or restarts it as it would the kernel's own wait.
  void Begin(const std::shared_ptr<CmFile>& file, const std::shared_ptr<const Listener>& listener,
             Notification call);
  // Returns the file of the thread's last wait if that has been answered, and otherwise null.
  std::shared_ptr<CmFile> FileThatWoke(pid_t thread);
  void End(pid_t thread);
  void EndAll();

  // A waiter that is cancelled, or leaves by longjmp, cannot say so. This lets go of the closed
  // files that only such waits hold, and returns how many closed files are still awaited.
  size_t ReleaseClosedFiles();

 private:
  struct Wait {
    std::shared_ptr<CmFile> file;
    std::shared_ptr<const Listener> listener;
    uint64_t call = 0;
    bool woken = false;  // the thread is on its way to ask for the event
  };
  using Waits = absl::flat_hash_map<pid_t, Wait>;

  // Removes the waits that their threads have left, and returns their files.
  std::vector<std::shared_ptr<CmFile>> TakeAbandoned(bool only_closed)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Wake(const CmFile* file);

  const pid_t process_;
  Mutex<LockRank::kEventWaits> mutex_;
  Waits waits_ ABSL_GUARDED_BY(mutex_);
  size_t prune_at_ ABSL_GUARDED_BY(mutex_) = 64;
};

}  // namespace rdmashim::broker
