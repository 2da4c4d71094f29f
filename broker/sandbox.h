// All the state of one broker.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "broker/member.h"

namespace rdmashim::broker {

// Thread-safe. It must last until the broker exits.
class Sandbox {
 public:
  // `owner` has the fields that say whose it is, such as job and user. The engine gave them.
  Sandbox(std::string id, Config first, std::optional<audit::Destination> log,
          const Json& owner = Json::object());

  [[nodiscard]] const std::string& id() const { return id_; }
  [[nodiscard]] Common& common() { return common_; }
  // Its layers and its owner are the sandbox's.
  [[nodiscard]] const std::shared_ptr<Member>& first() const { return first_; }

  // 0 until one has begun.
  [[nodiscard]] pid_t first_process() const { return first_process_; }
  void NoteProcess(pid_t process) {
    pid_t none = 0;
    first_process_.compare_exchange_strong(none, process);
  }

  // It lasts as long as it is held.
  std::shared_ptr<Member> Add(Config config, std::optional<audit::Destination> log,
                              const Json& owner);
  std::vector<std::shared_ptr<Member>> Members();

  // Auditor::AddSummaryTo, over all the members that it has had.
  Json Summary();
  // Member::Finish, for each.
  void Finish();

 private:
  const std::string id_;
  Common common_;
  std::atomic<pid_t> first_process_ = 0;

  std::mutex mutex_;
  std::vector<std::weak_ptr<Member>> members_;
  std::vector<std::shared_ptr<audit::Auditor>> auditors_;  // until their summaries are in `ended_`
  Json ended_ = audit::Auditor::EmptySummary();

  const std::shared_ptr<Member> first_;
};

}  // namespace rdmashim::broker
