// Finds who is at an address while a command waits.
#pragma once

#include "agent/leases/followed_sets.h"

namespace rdmashim::agent {

// For each sandbox. Further reads wait their turn, and only a full queue refuses one.
inline constexpr int kReadsAtOnce = 100;
inline constexpr int kReadsEachSecond = 50;
inline constexpr int kMostWaitingReads = 1000;

class Locator {
 public:
  Locator(Loop& loop, AsyncApi& api, LeasePaths paths, const FollowedSets& sets)
      : loop_(loop), api_(api), paths_(std::move(paths)), sets_(sets) {}

  void Locate(const std::string& sandbox, const control::Address& address, bool afresh,
              Done<Directory::Location> done);
  void Forget(const std::string& sandbox) { next_turn_.erase(sandbox); }

 private:
  struct Search {
    std::string sandbox;
    control::Address address;
    bool afresh;
    absl::Time deadline;
    Done<Directory::Location> done;
  };
  using OnRead = Done<std::optional<Record>>;

  [[nodiscard]] bool AnswerFromCache(const Search& search) const;
  void Begin(const Search& search);
  void Retry(const Search& search, const absl::Status& why, absl::Duration pause);
  void Read(const control::Address& address, OnRead done);
  void Send(const control::Address& address);
  void Judge(const Search& search, const Record& record, int looks);
  void Remember(const Record& record);
  void ListNodes(const std::string& token);

  Loop& loop_;
  AsyncApi& api_;
  const LeasePaths paths_;
  const FollowedSets& sets_;
  std::map<std::string, absl::Time> next_turn_;
  // An address is here while a read of it is under way. These wait for the next.
  std::map<control::Address, std::vector<OnRead>> reads_;
  // Not watched, since the agents that they name confirm them.
  std::map<control::Address, std::vector<ClusterNode>> hints_;
  int new_hints_ = 0;  // since the last list
  absl::Time next_list_ = absl::InfinitePast();
  Lifetime lifetime_;
};

}  // namespace rdmashim::agent
