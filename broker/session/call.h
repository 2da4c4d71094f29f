// One trapped system call, as the code that serves it sees it.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include <span>
#include "base/credentials.h"
#include "broker/notify/listener.h"
#include "broker/notify/notification.h"
#include "broker/session/session.h"
#include "protocol/handshake.h"

namespace rdmashim::broker {

struct Call {
  std::shared_ptr<const Listener> listener;  // a container has one for each `exec` too
  Notification notification;
  int fd;
  uint64_t operand;
  std::shared_ptr<Session> session;  // if the op has one
  size_t slot;
  // These keep the caller's Member and its Generation alive, for what outlasts the call.
  std::shared_ptr<const void> member{};
  std::shared_ptr<const void> generation{};
  // For a command that the poller took from the mailbox: the thread whose burst that began with,
  // which is only ever shown. The kernel has not said who posted it, so `notification` names no
  // thread and no call that is pending, and any question about the caller gets the safe answer.
  pid_t polled_for = 0;

  [[nodiscard]] bool is_polled() const { return polled_for != 0; }
  [[nodiscard]] int open_flags() const { return fd; }  // for Op::kOpenNode
  [[nodiscard]] protocol::Slot& mailbox() const { return session->mailbox().slots[slot]; }
  void Reply(Result result) const { listener->Reply(notification.id, result); }

  // Lets the kernel run the call if `refusal` is 0.
  void ContinueUnless(Result refusal) const;
  // kAborted if the call is over, so that what was read may be another thread's.
  [[nodiscard]] absl::StatusOr<Credentials> ReadCredentials() const;
  // Runs `work` with the caller's rights to files, and returns its result. -EACCES if it cannot.
  [[nodiscard]] Result AsCaller(const std::function<Result()>& work) const;

  // A duplicate of one of the caller's fds. Empty, with errno set, if the broker may not have it.
  [[nodiscard]] UniqueFd CopyFd(int number) const;
  // Whether the caller's fd is known not to be open.
  [[nodiscard]] bool IsClosed(int number) const;
  // Whether it is one of these nodes, or cannot be seen.
  [[nodiscard]] bool MayBeAmong(std::span<const protocol::NodePattern> nodes, int number) const;

  // Leaves a line for the shim to show. Without a session the broker writes it itself.
  void LeaveMessage(std::string_view message) const;
};

}  // namespace rdmashim::broker
