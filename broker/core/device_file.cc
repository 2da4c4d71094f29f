#include "broker/core/device_file.h"

#include <sys/epoll.h>

namespace rdmashim::broker {

VerbsFile::VerbsFile(UniqueFd fd, grant::GrantedDevice device, const verbs::Vendor& vendor,
                     Ledger& ledger)
    : fd_(std::make_shared<const UniqueFd>(std::move(fd))),
      device_(std::move(device)),
      vendor_(vendor),
      ledger_(ledger) {
  ledger_.Watch(fd_, vendor_.driver);
}

VerbsFile::~VerbsFile() { ledger_.Unwatch(std::move(fd_)); }

std::shared_ptr<QpTable> VerbsFile::TableIn(QpTables& tables) {
  const std::lock_guard lock(mutex_);
  if (table_) return table_;
  if (const SharedFd channel = ledger_.ChannelOf(fd_))
    table_ = tables.Of(channel, device_, vendor_);
  return table_;
}

void CmFile::ReplyWhenReadable(const std::shared_ptr<const Listener>& listener, Notification call) {
  const std::lock_guard lock(mutex_);
  if (!listener->IsPending(call.id)) return;  // or it would replace the thread's newer call
  if (handed_over_) return listener->Reply(call.id, 0);
  // The broker is not told when a waiter is cancelled or interrupted, so the map would only grow.
  if (waiting_.size() > prune_at_) {
    absl::erase_if(waiting_, [](const auto& item) {
      return !item.second.first->IsPending(item.second.second);
    });
    prune_at_ = 2 * waiting_.size() + 64;
  }
  if (watch_ == 0) {
    watch_ = loop_.Once(fd(), EPOLLIN, [weak = weak_from_this()] {
      if (const std::shared_ptr<CmFile> file = weak.lock()) file->WakeAll();
    });
  }
  if (watch_ == 0) {
    listener->Reply(call.id, -ENOMEM);
    return;
  }
  waiting_[call.thread] = {listener, call.id};
}

void CmFile::HandOver() {
  {
    const std::lock_guard lock(mutex_);
    handed_over_ = true;
  }
  WakeAll();
}

void CmFile::WakeAll() {
  const std::lock_guard lock(mutex_);
  for (const auto& [thread, call] : waiting_) call.first->Reply(call.second, 0);
  waiting_.clear();
  loop_.Cancel(std::exchange(watch_, 0));
}

}  // namespace rdmashim::broker
