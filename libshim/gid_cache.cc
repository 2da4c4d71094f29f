#include "libshim/gid_cache.h"

#include <fcntl.h>

#include <algorithm>
#include <cstring>

#include "libshim/clock.h"
#include "libshim/user_memory.h"

namespace rdmashim::shim {
namespace {

// What the sandbox may see also depends on whose namespace has an address, of which the device
// sends no event.
constexpr int64_t kLongestKeptNs = 1'000'000'000;

constexpr uint64_t FdInKey(int fd) { return static_cast<uint64_t>(fd) + 1; }

// The program knows nothing of the fd, and may have closed it and used its number again.
bool IsEventFile(int fd) { return Syscall(SYS_fcntl, fd, F_GETSIG) == protocol::PortGids::kTag; }

// A read of no bytes takes no event, and costs half as much as a poll.
bool HasNoGidEvent(int fd) {
  char nothing = 0;
  return IsEventFile(fd) && Syscall(SYS_read, fd, &nothing, 0L) == -EAGAIN;
}

void CloseEvents(std::atomic<int>& word) {
  const int fd = word.exchange(0) - 1;
  if (fd >= 0 && IsEventFile(fd)) Syscall(SYS_close, fd);
}

// All but its data, in one comparison.
inline bool Is(const ib_uverbs_attr& attr, uint16_t id, uint16_t length) {
  const std::array<uint16_t, 4> expected = {id, length, UVERBS_ATTR_F_MANDATORY, 0};
  static_assert(sizeof expected == offsetof(ib_uverbs_attr, data));
  return std::memcmp(&attr, expected.data(), sizeof expected) == 0;
}

Result LookUp(const protocol::PortGids& gids, const GidQuery& query) {
  if (query.index >= gids.length) return -EINVAL;
  const std::span entries = std::span(gids.entries).first(gids.count);
  const auto found =
      std::ranges::lower_bound(entries, query.index, {}, &ib_uverbs_gid_entry::gid_index);
  if (found == entries.end() || found->gid_index != query.index) return -ENODATA;
  std::memcpy(ToPointer(query.output->data), &*found, sizeof *found);
  query.output->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
  return 0;
}

}  // namespace

std::optional<GidQuery> GidQuery::Of(int fd, protocol::FileInfo file, void* argument) {
  constexpr size_t kLength = sizeof(verbs::IoctlHeader) + 4 * sizeof(ib_uverbs_attr);
  const verbs::IoctlHeader expected = {
      kLength, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY, 4, 0, file.driver, 0};
  if (!IsUsable(argument, sizeof expected, Use::kRead) ||
      std::memcmp(argument, &expected, sizeof expected) != 0 ||
      !IsUsable(argument, kLength, Use::kWrite))
    return std::nullopt;
  ib_uverbs_attr* const attrs = static_cast<ib_uverbs_ioctl_hdr*>(argument)->attrs;
  const bool is_usual =
      Is(attrs[0], UVERBS_ATTR_QUERY_GID_ENTRY_PORT, sizeof(uint64_t)) &&
      Is(attrs[1], UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX, sizeof(uint64_t)) &&
      Is(attrs[2], UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS, sizeof(uint32_t)) &&
      Is(attrs[3], UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, sizeof(ib_uverbs_gid_entry)) &&
      attrs[0].data <= UINT8_MAX && attrs[1].data <= UINT32_MAX && attrs[2].data == 0 &&
      IsUsable(ToPointer(attrs[3].data), sizeof(ib_uverbs_gid_entry), Use::kWrite);
  if (!is_usual) return std::nullopt;
  return GidQuery{FdInKey(fd) << 32 | uint64_t{file.tag} << 8 | attrs[0].data,
                  static_cast<uint32_t>(attrs[1].data), &attrs[3]};
}

GidCache::Table* GidCache::Find(uint64_t key) {
  const auto* const found = std::find(keys_.begin(), keys_.end(), key);
  return found == keys_.end() ? nullptr : &tables_[found - keys_.begin()];
}

std::optional<Result> GidCache::Answer(const GidQuery& query, protocol::Mailbox& mailbox,
                                       bool& wants_table) {
  Table* const table = Find(query.key);
  wants_table = table == nullptr && Find(0) != nullptr;
  if (table == nullptr) return std::nullopt;
  const int64_t now_ns = table->resolved_ns = CoarseNanoseconds();
  return AnswerFrom(*table, query, mailbox, now_ns, wants_table);
}

std::optional<Result> GidCache::AnswerAgain(const GidQuery& query, protocol::Mailbox& mailbox) {
  Table* const table = Find(query.key);
  const int64_t now_ns = CoarseNanoseconds();
  if (table == nullptr || table->resolved_ns != now_ns) return std::nullopt;
  bool wants_table = false;
  return AnswerFrom(*table, query, mailbox, now_ns, wants_table);
}

std::optional<Result> GidCache::AnswerFrom(Table& table, const GidQuery& query,
                                           protocol::Mailbox& mailbox, int64_t now_ns,
                                           bool& wants_table) {
  std::optional<Result> result;
  if ((table.users++ & kWriting) == 0 && keys_[&table - tables_.data()] == query.key) {
    wants_table = table.changes != Changes(mailbox) || table.expires_ns < now_ns;
    // Where the broker has given no table, it is not asked for one again until then.
    if (!wants_table && table.gids.events >= 0) {
      wants_table = !HasNoGidEvent(EventsOf(table) - 1);
      if (!wants_table) result = LookUp(table.gids, query);
      if (query.index != table.asked && !mailbox.has_scanned_gids) mailbox.has_scanned_gids = true;
    }
  }
  --table.users;
  return result;
}

void GidCache::Keep(const GidQuery& query, const protocol::PortGids& gids, uint32_t changes) {
  // A table that still has this number has lost its own file.
  for (size_t i = 0; gids.events >= 0 && i < kMostTables; ++i) {
    int word = gids.events + 1;
    if (keys_[i] != 0) events_[i].compare_exchange_strong(word, 0);
  }
  Table* const known = Find(query.key);
  Table* const table = known != nullptr ? known : Find(0);
  if (uint32_t none = 0;
      table == nullptr || !table->users.compare_exchange_strong(none, kWriting)) {
    if (gids.events >= 0) Syscall(SYS_close, gids.events);
    return;
  }
  CloseEvents(EventsOf(*table));
  table->changes = changes;
  table->expires_ns = CoarseNanoseconds() + kLongestKeptNs;
  table->asked = query.index;
  const size_t count = std::min<size_t>(gids.count, gids.entries.size());
  std::memcpy(&table->gids, &gids,
              offsetof(protocol::PortGids, entries) + count * sizeof(ib_uverbs_gid_entry));
  EventsOf(*table) = gids.events + 1;
  keys_[table - tables_.data()] = query.key;
  table->users -= kWriting;
}

void GidCache::Forget(int fd) {
  for (size_t i = 0; i < kMostTables; ++i) {
    if (keys_[i] >> 32 != FdInKey(fd)) continue;
    CloseEvents(events_[i]);
    keys_[i] = 0;
  }
}

void GidCache::NoteRead(const ib_uverbs_async_event_desc& event) {
  constexpr uint32_t kGidChange = 18;  // IB_EVENT_GID_CHANGE
  if (event.event_type == kGidChange && event.element <= UINT8_MAX) ++events_read_;
}

void GidCache::CloseInheritedEvents() {
  for (std::atomic<int>& word : events_) {
    if (word != 0) CloseEvents(word);  // a needless write would copy the page
  }
}

}  // namespace rdmashim::shim
