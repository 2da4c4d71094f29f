#include "broker/rdma/objects/port_events.h"

#include <algorithm>

#include "base/poll_now.h"
#include "broker/notify/fd_limit.h"

namespace rdmashim::broker {

UniqueFd PortEvents::NewFile() const {
  return awaits_programs_file_ ? UniqueFd() : file_.NewAsyncEventFile();
}

bool PortEvents::HasLid(const host::Port& port, uint16_t lid) {
  const std::pair asked(port.number(), lid);
  MutexLock lock(mutex_);
  if (!events_ || PollNow(events_->get(), POLLIN) != 0) {
    lids_.clear();
    UniqueFd file = NewFile();
    events_ =
        file && MayKeep(file.get()) ? std::make_shared<const UniqueFd>(std::move(file)) : nullptr;
  }
  if (std::ranges::count(lids_, asked) != 0) return true;
  const SharedFd before = events_;
  lock.unlock();
  if (!port.HasLid(lid)) return false;
  lock.lock();
  if (before && before == events_) lids_.push_back(asked);
  return true;
}

}  // namespace rdmashim::broker
