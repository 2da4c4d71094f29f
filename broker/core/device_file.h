// The broker's duplicate of a device fd that one process holds.
#pragma once

#include <memory>
#include <mutex>

#include "absl/container/flat_hash_map.h"
#include "base/event_loop.h"
#include "broker/connections/qp_tables.h"
#include "broker/core/listener.h"
#include "broker/ledger/ledger.h"
#include "grant/rdma_grant.h"
#include "verbs/schema.h"

namespace rdmashim::broker {

class VerbsFile {
 public:
  VerbsFile(UniqueFd fd, grant::GrantedDevice device, const verbs::Vendor& vendor, Ledger& ledger);
  VerbsFile(const VerbsFile&) = delete;
  VerbsFile& operator=(const VerbsFile&) = delete;
  ~VerbsFile();

  [[nodiscard]] const SharedFd& fd() const { return fd_; }
  [[nodiscard]] Uverbs uverbs() const { return {fd_->get(), vendor_.driver}; }
  [[nodiscard]] const grant::GrantedDevice& device() const { return device_; }
  [[nodiscard]] const verbs::Vendor& vendor() const { return vendor_; }

  // Its context's. Null, with errno set, if it has none or that cannot be watched.
  std::shared_ptr<QpTable> TableIn(QpTables& tables);

 private:
  SharedFd fd_;
  const grant::GrantedDevice device_;
  const verbs::Vendor& vendor_;
  Ledger& ledger_;
  std::mutex mutex_;
  std::shared_ptr<QpTable> table_;
};

class CmFile : public std::enable_shared_from_this<CmFile> {
 public:
  CmFile(UniqueFd fd, EventLoop& loop) : fd_(std::move(fd)), loop_(loop) {}
  CmFile(const CmFile&) = delete;
  CmFile& operator=(const CmFile&) = delete;
  ~CmFile() { loop_.Cancel(watch_); }

  [[nodiscard]] int fd() const { return fd_.get(); }

  // Answers the call once an event is queued, and occupies no thread meanwhile. To the program it
  // is a blocked system call like the kernel's own: a signal interrupts or restarts it, and closing
  // the fd in another thread does not end it.
  void ReplyWhenReadable(const std::shared_ptr<const Listener>& listener, Notification call);
  // Another record has taken this one's fd number, maybe for the same file. The waiters ask again.
  void HandOver();

 private:
  void WakeAll();

  const UniqueFd fd_;
  EventLoop& loop_;
  std::mutex mutex_;
  EventLoop::Token watch_ = 0;
  bool handed_over_ = false;
  size_t prune_at_ = 64;
  // Each thread's latest notification.
  absl::flat_hash_map<pid_t, std::pair<std::shared_ptr<const Listener>, uint64_t>> waiting_;
};

// One or the other, or neither.
struct DeviceFile {
  std::shared_ptr<VerbsFile> verbs;
  std::shared_ptr<CmFile> cm;
};

}  // namespace rdmashim::broker
