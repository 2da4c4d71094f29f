#include "base/event_loop.h"

#include <sys/epoll.h>

namespace rdmashim {

EventLoop::EventLoop() : epoll_(epoll_create1(EPOLL_CLOEXEC)) {}

EventLoop::Token EventLoop::Once(int fd, uint32_t events, std::function<void()> callback) {
  const MutexLock lock(mutex_);
  epoll_event event{.events = events, .data = {.u64 = ++last_token_}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0) return 0;
  watches_[last_token_] = {fd, std::move(callback)};
  return last_token_;
}

std::function<void()> EventLoop::Take(Token token) {
  const MutexLock lock(mutex_);
  auto node = watches_.extract(token);
  if (!node) return nullptr;
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, node.mapped().fd, nullptr);
  return std::move(node.mapped().callback);
}

void EventLoop::Cancel(Token token) { Take(token); }

void EventLoop::Step() {
  epoll_event event{};
  if (epoll_wait(epoll_.get(), &event, 1, -1) != 1) return;
  if (const std::function<void()> callback = Take(event.data.u64)) callback();
}

}  // namespace rdmashim
