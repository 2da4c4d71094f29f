#include "broker/rdma/objects/event_waits.h"

#include "absl/container/flat_hash_set.h"
#include "base/credentials.h"
#include "base/threads.h"

namespace rdmashim::broker {

// Released files are closed after the mutex is unlocked, as destroying their ids takes time.

void EventWaits::Begin(const std::shared_ptr<CmFile>& file,
                       const std::shared_ptr<const Listener>& listener, Notification call) {
  Wait wait = {file, listener, call.id};
  std::vector<std::shared_ptr<CmFile>> released;
  const MutexLock lock(mutex_);
  if (!listener->IsPending(call.id)) return;  // or it would replace the thread's newer call
  if (waits_.size() > prune_at_) {
    released = TakeAbandoned(false);
    prune_at_ = 2 * waits_.size() + 64;
  }
  const bool watched = file->WhenReadable([weak = weak_from_this(), which = file.get()] {
    if (const std::shared_ptr<EventWaits> self = weak.lock()) self->Wake(which);
  });
  if (!watched) return listener->Reply(call.id, -ENOMEM);
  std::swap(waits_[call.thread], wait);
}

std::shared_ptr<CmFile> EventWaits::FileThatWoke(pid_t thread) {
  const MutexLock lock(mutex_);
  const auto found = waits_.find(thread);
  return found != waits_.end() && found->second.woken ? found->second.file : nullptr;
}

void EventWaits::End(pid_t thread) {
  Waits::node_type ended;
  const MutexLock lock(mutex_);
  const auto found = waits_.find(thread);
  if (found == waits_.end()) return;
  // A worker may come so late that the thread is in its next wait.
  const Wait& wait = found->second;
  if (wait.woken || !wait.listener->IsPending(wait.call)) ended = waits_.extract(found);
}

void EventWaits::EndAll() {
  Waits ended;
  const MutexLock lock(mutex_);
  ended.swap(waits_);
}

size_t EventWaits::ReleaseClosedFiles() {
  std::vector<std::shared_ptr<CmFile>> released;
  absl::flat_hash_set<const CmFile*> awaited;
  const MutexLock lock(mutex_);
  released = TakeAbandoned(true);
  for (const auto& [thread, wait] : waits_) {
    if (wait.file->closed()) awaited.insert(wait.file.get());
  }
  return awaited.size();
}

std::vector<std::shared_ptr<CmFile>> EventWaits::TakeAbandoned(bool only_closed) {
  std::vector<std::shared_ptr<CmFile>> files;
  absl::erase_if(waits_, [&](const auto& item) {
    const auto& [thread, wait] = item;
    if (only_closed && !wait.file->closed()) return false;
    if (wait.woken ? HasThread(process_, thread) : wait.listener->IsPending(wait.call))
      return false;
    files.push_back(wait.file);
    return true;
  });
  return files;
}

void EventWaits::Wake(const CmFile* file) {
  const MutexLock lock(mutex_);
  bool may_release = false;
  for (auto& [thread, wait] : waits_) {
    if (wait.file.get() != file || wait.woken) continue;
    wait.woken = wait.listener->TryReply(wait.call, 0);
    may_release |= !wait.woken && file->closed();
  }
  // The event may be a connection request, which only the file's end turns away.
  if (may_release) StartDetached([self = shared_from_this()] { self->ReleaseClosedFiles(); });
}

}  // namespace rdmashim::broker
