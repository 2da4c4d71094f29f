#include "broker/state/member.h"

#include <sys/epoll.h>

#include "absl/time/clock.h"
#include "base/threads.h"

namespace rdmashim::broker {
namespace {

uint64_t NewMemberId() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

}  // namespace

void Resources::TidyLedgerWhenDue() {
  const auto tidy = [this] {
    ledger.Tidy();
    TidyLedgerWhenDue();
  };
  // Off the loop's thread, as that may tear a context down.
  std::ignore = loop.Once(ledger.events(), EPOLLIN, [tidy] {
    if (!StartDetached(tidy)) tidy();
  });
}

void Resources::RecordEnds(bool forget) {
  for (const std::shared_ptr<QpTable>& table : qps.All()) table->RecordEnds(forget);
  cm_ids.connected.RecordEnds(forget);
}

void Resources::AwaitAnswers() const {
  for (int milliseconds = 0; milliseconds < 10'000 && unanswered_changes != 0; ++milliseconds)
    usleep(1000);
}

Member::Member(Resources& resources, Config config, std::shared_ptr<audit::Auditor> auditor,
               Origin origin)
    : resources(resources),
      id(NewMemberId()),
      origin(std::move(origin)),
      start(std::make_shared<const Config>(std::move(config))),
      auditor(std::move(auditor)) {
  Switch(Prepare(start));
}

std::shared_ptr<Generation> Member::Current() {
  const MutexLock lock(mutex_);
  return current_;
}

std::unique_ptr<Generation, Member::Leave> Member::Enter() {
  const MutexLock lock(mutex_);
  ++current_->running;
  return {current_.get(), {}};
}

std::shared_ptr<Generation> Member::Prepare(std::shared_ptr<const Config> config) {
  return std::make_shared<Generation>(resources, std::move(config), *auditor, bare_netlink);
}

void Member::Switch(std::shared_ptr<Generation> next) {
  const MutexLock lock(mutex_);
  if (current_) earlier_.push_back(current_);
  current_ = std::move(next);
}

bool Member::AwaitEarlierCalls(absl::Time deadline) {
  // It polls, so that a call's end costs no lock and no wake-up.
  for (;; usleep(1000)) {
    const MutexLock lock(mutex_);
    std::erase_if(earlier_, [](const auto& generation) { return generation->running == 0; });
    if (earlier_.empty() || absl::Now() > deadline) return earlier_.empty();
  }
}

void Member::Finish() const {
  start->spare_folders.Remove();
  auditor->Flush();
}

}  // namespace rdmashim::broker
