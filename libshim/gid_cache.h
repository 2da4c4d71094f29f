// Answers GID queries from the tables that the broker has given, as libraries scan a whole table
// for each connection.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

#include "libshim/result.h"
#include "protocol/mailbox.h"
#include "verbs/request.h"

namespace rdmashim::shim {

// A QUERY_GID_ENTRY of the very form that libibverbs sends. Any other is left to the broker.
struct GidQuery {
  static std::optional<GidQuery> Of(int fd, protocol::FileInfo file, void* argument);

  uint64_t key;  // the fd, its tag and the port
  uint32_t index;
  ib_uverbs_attr* output;
};

// One process's. All zeros is its first state. No thread ever waits for another here: one that
// finds a table in the making asks the broker.
class GidCache {
 public:
  // The query's result; or nothing, and then `wants_table` says whether to ask for the table too.
  std::optional<Result> Answer(const GidQuery& query, protocol::Mailbox& mailbox,
                               bool& wants_table);
  // The same for an fd that has not been resolved, which would cost a third of the answer. The
  // wrappers see each close through libc, so it is resolved only once in each tick of the clock.
  std::optional<Result> AnswerAgain(const GidQuery& query, protocol::Mailbox& mailbox);
  // Rises with whatever outdates every table: a change of policy, or an event that has been read.
  [[nodiscard]] uint32_t Changes(const protocol::Mailbox& mailbox) const {
    return mailbox.changes + events_read_;
  }
  // Takes the event file. `changes` is from before the broker was asked.
  void Keep(const GidQuery& query, const protocol::PortGids& gids, uint32_t changes);
  // The device's fd is about to be closed, or has come to mean another file.
  void Forget(int fd);
  // The program has read this. If it is an async event, the kernel may not have come to the
  // tables' own event files yet.
  void NoteRead(const ib_uverbs_async_event_desc& event);
  // For a forked child, which has no tables. A copy of their files would keep the devices open.
  static void CloseInheritedEvents();

 private:
  static constexpr size_t kMostTables = 64;
  static constexpr uint32_t kWriting = 1U << 31;

  struct Table {
    std::atomic<uint32_t> users;       // how many threads read it, and kWriting
    std::atomic<int64_t> resolved_ns;  // when the device's fd last was
    uint32_t changes;
    int64_t expires_ns;
    uint32_t asked;  // the index that the broker has been asked for
    protocol::PortGids gids;
  };

  Table* Find(uint64_t key);
  std::atomic<int>& EventsOf(const Table& table) { return events_[&table - tables_.data()]; }
  std::optional<Result> AnswerFrom(Table& table, const GidQuery& query, protocol::Mailbox& mailbox,
                                   int64_t now_ns, bool& wants_table);

  std::atomic<uint32_t> events_read_;
  std::array<std::atomic<uint64_t>, kMostTables> keys_;  // 0 for a free table
  std::array<Table, kMostTables> tables_;
  // One more than each table's PortGids::events. A fork wipes the tables, but not these.
  static inline constinit std::array<std::atomic<int>, kMostTables> events_{};
};

}  // namespace rdmashim::shim
