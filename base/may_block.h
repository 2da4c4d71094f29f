// Lets code that is about to block tell whoever runs its thread.
#pragma once

#include <condition_variable>
#include <mutex>
#include <utility>

namespace rdmashim {

// While it lives, this thread's other duties go to another. It may be nested.
class MayBlock {
 public:
  class Observer {
   public:
    virtual void BeforeBlocking() = 0;
    virtual void AfterBlocking() = 0;

   protected:
    ~Observer() = default;
  };

  // For this thread; null for none.
  static void Observe(Observer* observer) { current = observer; }

  MayBlock() : observer_(std::exchange(current, nullptr)) {
    if (observer_ != nullptr) observer_->BeforeBlocking();
  }
  MayBlock(const MayBlock&) = delete;
  MayBlock& operator=(const MayBlock&) = delete;
  ~MayBlock() {
    if (observer_ != nullptr) observer_->AfterBlocking();
    current = observer_;
  }

 private:
  static inline constinit thread_local Observer* current = nullptr;
  Observer* const observer_;
};

// As condition_variable::wait, under MayBlock if it must wait.
template <typename Predicate>
void Await(std::condition_variable& changed, std::unique_lock<std::mutex>& lock, Predicate ready) {
  if (ready()) return;
  const MayBlock waiting;
  changed.wait(lock, ready);
}

}  // namespace rdmashim
