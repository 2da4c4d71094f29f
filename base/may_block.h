// Lets code that is about to block tell whoever runs its thread.
#pragma once

#include <functional>
#include <utility>

#include "base/mutex.h"

namespace rdmashim {

// Marks a scope that may sleep, so that another thread receives calls meanwhile. It may be nested.
class MayBlock {
 public:
  class Observer {
   public:
    virtual void BeforeBlocking() = 0;
    virtual void AfterBlocking() = 0;

   protected:
    ~Observer() = default;
  };

  // Sets this thread's observer, which may be null.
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

// As CondVar::Wait, under MayBlock if it must wait.
template <LockRank kRank>
void Await(CondVar& changed, Mutex<kRank>& mutex, auto ready) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
  if (std::invoke(ready)) return;  // clang cannot tell that `mutex` is the one `ready` requires
  const MayBlock waiting;
  changed.Wait(mutex, ready);
}

}  // namespace rdmashim
