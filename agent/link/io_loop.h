// The agent's Loop, on Asio. Asio is slow to compile, so only this folder includes it.
#pragma once

#include <memory>

#include "agent/core/loop.h"

namespace asio {
class io_context;
}  // namespace asio

namespace rdmashim::agent {

class Workers;

class IoLoop final : public Loop {
 public:
  IoLoop();
  // Waits for offloaded work that has begun. No callback runs any more.
  ~IoLoop() override;

  // Makes this thread the loop's, until Stop. It may be called again.
  void Run();
  // From any thread.
  void Stop();

  void Post(std::function<void()> callback) override;
  void After(absl::Duration delay, std::function<void()> callback) override;
  void WhileReadable(int fd, std::function<bool()> callback) override;
  void Offload(std::function<void()> work, std::function<void()> then) override;
  [[nodiscard]] absl::Time Now() const override;

  asio::io_context& context() { return *context_; }

 private:
  std::unique_ptr<asio::io_context> context_;
  std::unique_ptr<Workers> workers_;
};

}  // namespace rdmashim::agent
