// Makes the Leases say what this node has: it claims addresses, withdraws them, and hands them
// over. Each write names the version that it replaces, so of two agents that race, one reads again.
#pragma once

#include <set>

#include "agent/leases/record.h"
#include "agent/leases/reflector.h"

namespace rdmashim::agent {

// How long a Lease stays withdrawn. By then each broker has been told, or its agent has found
// itself cut off and the broker has stopped believing it.
inline constexpr absl::Duration kWithdrawnTime = absl::Seconds(6);
static_assert(kLongestSilence <= absl::Seconds(3) && kHandOverTime <= absl::Seconds(3));
inline constexpr size_t kMostNodesAtAnAddress = 16;

class Claims {
 public:
  using Callback = std::function<void(const absl::Status&)>;

  Claims(Loop& loop, AsyncApi& api, LeasePaths paths, RecordedNode node)
      : loop_(loop), api_(api), paths_(std::move(paths)), node_(std::move(node)) {}

  // It begins inactive. Once inactive again, it withdraws all that the node has and then rests.
  void SetActive(bool is_active);
  void SetShared(const std::vector<control::Address>& addresses);

  // `record` is a pod's, without nodes. `done` gets AlreadyExists if the address has a live holder,
  // and the claim is then dropped. After any other failure it is tried again.
  void Claim(const Record& record, Callback done);
  // Withdraws the sandbox's other addresses, those that an earlier agent has published too.
  void KeepOnly(const std::string& sandbox, const std::vector<control::Address>& addresses);
  // Until this call, what an earlier agent has published is left alone.
  void SpareOnly(std::set<std::string> sandboxes);
  // Withdraws another node's record, if its holder has gone.
  void Evict(const control::Address& address);

 private:
  struct Slot {
    std::optional<Record> claim{};  // a pod's
    std::vector<Callback> waiting{};
    bool is_held = false;
    bool is_suspect = false;
    bool is_busy = false;   // a call or a timer of its own is under way
    bool is_stale = false;  // the Lease has changed meanwhile
    int writes = 0;         // since it was last settled
    int failures = 0;
    std::string withdrawn_version{};
    absl::Time withdrawn_at{};  // by this node's clock, when it first saw that version
  };
  // A Lease as it was read.
  struct Found {
    Record record;
    nlohmann::json preconditions;
  };

  [[nodiscard]] std::optional<Record> Wanted(const control::Address& address) const;
  [[nodiscard]] bool IsSpared(const Record& record) const;
  [[nodiscard]] bool IsInOrder(const control::Address& address) const;
  void Review(const control::Address& address);
  void ReviewAll();
  void Drop(const control::Address& address);
  void Wake(const control::Address& address);
  void FindNode(const control::Address& waiting);
  void Read(const control::Address& address);
  void Decide(const control::Address& address, const absl::StatusOr<nlohmann::json>& lease);
  void Take(Record wanted, const Found& found);
  void Release(const Found& found);
  void WithdrawIfDead(const Found& found);
  void Withdraw(const Found& found);
  void Delete(const Found& found);
  bool HasWaited(const Found& found);
  void Replace(const Found& found, const Record& record);
  void Write(const control::Address& address, const std::string& method, nlohmann::json body);
  void Settle(const control::Address& address, const absl::Status& status);
  void Answer(Slot& slot, const absl::Status& status);
  void RestIfDone();

  Loop& loop_;
  AsyncApi& api_;
  const LeasePaths paths_;
  RecordedNode node_;  // its uid is empty until it has been read
  bool is_active_ = false;
  std::optional<std::set<control::Address>> shared_;
  std::optional<std::set<std::string>> spared_;
  std::set<std::string> reported_;  // before SpareOnly, the sandboxes whose addresses are known
  std::map<control::Address, Slot> slots_;
  std::vector<control::Address> awaiting_node_;
  std::optional<Mirror<Record>> own_;  // so that what is lost or left over gets mended
  Lifetime lifetime_;
};

}  // namespace rdmashim::agent
