#include "broker/state/member.h"

#include <sys/epoll.h>
#include <sys/stat.h>

#include "base/threads.h"

namespace rdmashim::broker {
namespace {

uint64_t NewMemberId() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

}  // namespace

void Common::TidyLedgerWhenDue() {
  const auto tidy = [this] {
    ledger.Tidy();
    TidyLedgerWhenDue();
  };
  // Off the loop's thread, as that may tear a context down.
  std::ignore = loop.Once(ledger.events(), EPOLLIN, [tidy] {
    if (!StartDetached(tidy)) tidy();
  });
}

void Common::RecordEnds(bool forget) {
  for (const std::shared_ptr<QpTable>& table : qps.All()) table->RecordEnds(forget);
  cm_ids.connected.RecordEnds(forget);
}

void Common::AwaitAnswers() const {
  for (int milliseconds = 0; milliseconds < 10'000 && unanswered_changes != 0; ++milliseconds)
    usleep(1000);
}

Member::Member(Common& whole, Config settled, std::shared_ptr<audit::Auditor> records)
    : common(whole),
      id(NewMemberId()),
      start(std::make_shared<const Config>(std::move(settled))),
      auditor(std::move(records)) {
  Switch(Prepare(start));
}

std::shared_ptr<Generation> Member::Current() {
  const std::lock_guard lock(mutex_);
  return current_;
}

std::unique_ptr<Generation, Member::Leave> Member::Enter() {
  const std::lock_guard lock(mutex_);
  ++current_->running;
  return {current_.get(), {}};
}

std::shared_ptr<Generation> Member::Prepare(std::shared_ptr<const Config> config) {
  return std::make_shared<Generation>(common, std::move(config), *auditor, bare_netlink);
}

void Member::Switch(std::shared_ptr<Generation> next) {
  constexpr size_t kMostViews = 64;
  struct stat view {};
  fstat(next->config.view->fd(), &view);
  const std::lock_guard lock(mutex_);
  if (views_.size() == kMostViews) views_.erase(views_.begin() + 1);
  views_.push_back(view.st_ino);
  if (current_) earlier_.push_back(current_);
  current_ = std::move(next);
}

bool Member::HasEarlierCalls() {
  const std::lock_guard lock(mutex_);
  std::erase_if(earlier_, [](const auto& generation) { return generation->running == 0; });
  return !earlier_.empty();
}

std::vector<uint64_t> Member::Views() {
  const std::lock_guard lock(mutex_);
  return views_;
}

void Member::Finish() const {
  start->spare_folders.Remove();
  auditor->Flush();
}

}  // namespace rdmashim::broker
