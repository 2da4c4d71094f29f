#include "broker/session/sessions.h"

#include <sys/epoll.h>
#include <sys/random.h>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/poll_now.h"
#include "base/status_macros.h"
#include "base/threads.h"
#include "broker/session/process_state.h"

namespace rdmashim::broker {

void Sessions::NoteEnd(Session& session) {
  control::Snapshot::Process process = {.pid = session.process(),
                                        .wait_status = session.WaitStatus()};
  ReadState(process);
  if (const auto empty = session.gid_queries().OnlyEmpty();
      empty && process.wait_status > 0 && !session.mailbox().has_scanned_gids)
    history_.NoteFailure(*session.owner(), empty->device, empty->fault);
  history_.NoteExit(*session.owner(), process.wait_status);
  for (const DeviceFile& file : session.Files()) {
    if (file.verbs) file.verbs->TakeLastLooks(session.process());
  }
}

template <typename Predicate>
void Sessions::EndIf(Predicate predicate) {
  std::vector<Entry> ended;
  std::shared_lock ending(ending_, std::defer_lock);
  {
    const MutexLock lock(mutex_);
    absl::erase_if(entries_, [&](const auto& item) {
      if (!predicate(item.first, *item.second.session)) return false;
      ended.push_back(item.second);
      return true;
    });
    if (ended.empty()) return;
    ending.lock();
    closing_ += ended.size();
  }
  for (const Entry& entry : ended) {
    loop_.Cancel(entry.watch);
    NoteEnd(*entry.session);
    entry.session->DropAll();
    ++ended_;
  }
  // A session also holds fds that the process passed in, whose close can block for ever. EndExited
  // waits for this lock, and must not wait for those.
  ending.unlock();
  for (; !ended.empty(); --closing_) ended.pop_back();
}

absl::StatusOr<std::shared_ptr<Session>> Sessions::Start(const Owner& owner) {
  EndProcess(owner.identity.process);
  absl::StatusOr<std::shared_ptr<Session>> session = Add(owner);
  if (!absl::IsResourceExhausted(session.status())) return session;
  EndExited();  // the room may be held by a process that has just died
  return Add(owner);
}

absl::StatusOr<std::shared_ptr<Session>> Sessions::Add(const Owner& owner) {
  ASSIGN_OR_RETURN(std::shared_ptr<Session> session, Session::Create(owner));
  uint64_t id = 0;
  if (getrandom(&id, sizeof id, 0) != sizeof id) return absl::ErrnoToStatus(errno, "getrandom");
  session->mailbox().session = id;

  const MutexLock lock(mutex_);
  if (entries_.size() + closing_ >= kMost) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a sandbox may have ", kMost, " processes that use devices; split the job"));
  }
  const EventLoop::Token watch = loop_.Once(session->pidfd(), EPOLLIN, [this, id] {
    const auto end = [this, id] {
      EndIf([id](uint64_t other, const Session& /*session*/) { return other == id; });
    };
    // Unpinning much memory takes long, and the loop must not wait for it.
    if (!StartDetached(end)) end();
  });
  if (watch == 0) return absl::ErrnoToStatus(errno, "epoll_ctl");
  entries_[id] = {session, watch};
  return session;
}

std::shared_ptr<Session> Sessions::Find(uint64_t id) {
  const MutexLock lock(mutex_);
  const auto found = entries_.find(id);
  return found == entries_.end() ? nullptr : found->second.session;
}

std::vector<std::shared_ptr<Session>> Sessions::All() {
  const MutexLock lock(mutex_);
  std::vector<std::shared_ptr<Session>> all;
  all.reserve(entries_.size());
  for (const auto& [id, entry] : entries_) all.push_back(entry.session);
  return all;
}

void Sessions::EndProcess(pid_t process) {
  EndIf(
      [process](uint64_t /*id*/, const Session& session) { return session.process() == process; });
}

void Sessions::NoteExits() {
  for (const std::shared_ptr<Session>& session : All()) {
    if (PollNow(session->pidfd(), POLLIN) != 0) NoteEnd(*session);
  }
  const MutexLock others_finished(ending_);
}

void Sessions::EndExited() {
  EndIf([](uint64_t /*id*/, const Session& session) {
    return PollNow(session.pidfd(), POLLIN) != 0;
  });
  const MutexLock others_finished(ending_);
}

}  // namespace rdmashim::broker
