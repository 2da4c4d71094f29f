// The broker's duplicate of a device fd that one process holds.
#pragma once

#include <fcntl.h>

#include <atomic>
#include <functional>
#include <memory>

#include "base/event_loop.h"
#include "base/mutex.h"
#include "broker/rdma/ledger/ledger.h"
#include "broker/rdma/objects/port_events.h"
#include "broker/rdma/objects/qp_tables.h"
#include "grant/rdma_grant.h"
#include "verbs/schema.h"

namespace rdmashim::broker {

class VerbsFile {
 public:
  VerbsFile(UniqueFd fd, grant::GrantedDevice device, const verbs::Vendor& vendor, Ledger& ledger);
  ~VerbsFile();

  [[nodiscard]] const SharedFd& fd() const { return fd_; }
  [[nodiscard]] Uverbs uverbs() const { return {fd_->get(), vendor_.driver}; }
  [[nodiscard]] const grant::GrantedDevice& device() const { return device_; }
  [[nodiscard]] const verbs::Vendor& vendor() const { return vendor_; }
  [[nodiscard]] PortEvents& port_events() const { return port_events_; }

  // Returns the table of the file's context. Null, with errno set, if there is no context or it
  // cannot be watched.
  std::shared_ptr<QpTable> TableIn(QpTables& tables);
  // Of the connections of a process that has ended.
  void TakeLastLooks(pid_t process);

 private:
  SharedFd fd_;
  const grant::GrantedDevice device_;
  const verbs::Vendor& vendor_;
  Ledger& ledger_;
  mutable PortEvents port_events_{uverbs()};
  Mutex<LockRank::kVerbsFile> mutex_;
  std::shared_ptr<QpTable> table_ ABSL_GUARDED_BY(mutex_);
};

class CmFile : public std::enable_shared_from_this<CmFile> {
 public:
  CmFile(UniqueFd fd, EventLoop& loop) : fd_(std::move(fd)), loop_(loop) {}
  ~CmFile() { loop_.Cancel(watch_); }

  [[nodiscard]] int fd() const { return fd_.get(); }
  [[nodiscard]] uint8_t tag() const { return tag_; }  // as in protocol::FileInfo

  // Calls back once, on the loop's thread, when an event is queued. If a callback is due already,
  // that one stands. Returns false if the file cannot be watched.
  [[nodiscard]] bool WhenReadable(std::function<void()> callback);

  // Whether the program's fd number has ceased to mean this record.
  [[nodiscard]] bool closed() const { return closed_; }
  void NoteClosed() { closed_ = true; }

 private:
  const UniqueFd fd_;
  const uint8_t tag_ = static_cast<uint8_t>(fcntl(fd_.get(), F_GETSIG));
  EventLoop& loop_;
  std::atomic<bool> closed_ = false;
  Mutex<LockRank::kCmFile> mutex_;
  EventLoop::Token watch_ ABSL_GUARDED_BY(mutex_) = 0;
};

// A uverbs file or an rdma_cm file. Both are null for an unknown fd.
struct DeviceFile {
  std::shared_ptr<VerbsFile> verbs;
  std::shared_ptr<CmFile> cm;
};

}  // namespace rdmashim::broker
