#include "verbs/table.h"

#include <algorithm>

#include "verbs/cm_table.h"
#include "verbs/core_table.h"
#include "verbs/vendor_table.h"

namespace rdmashim::verbs {
namespace {

constexpr size_t kRows = core::kCommands.size() + vendor::kCommands.size() + cm::kCommands.size();

constexpr auto kCommands = [] {
  std::array<Command, kRows> all;
  auto* end = std::ranges::copy(core::kCommands, all.begin()).out;
  end = std::ranges::copy(vendor::kCommands, end).out;
  std::ranges::copy(cm::kCommands, end);
  for (Command& command : all) {
    uint8_t number = 0;
    for (const Param& param : command.params) {
      const ParamSet bit = 1U << number++;
      command.with_role[static_cast<size_t>(param.role)] |= bit;
      if (param.zero_if_absent) command.with_default |= bit;
      if (param.kind != Kind::kMember) command.declarations[HashAttribute(param.attr)] = number;
    }
    command.has_extensions =
        std::ranges::count(vendor::kExtensions, command.key, &Extension::command) != 0;
  }
  return all;
}();

// Rows are large, so look-ups search this instead.
struct IndexEntry {
  uint64_t key = 0;
  size_t row = 0;
};
constexpr uint64_t Packed(Key key) {
  return static_cast<uint64_t>(key.family) << 40 | uint64_t{key.driver} << 32 | key.id;
}
constexpr auto kIndex = [] {
  std::array<IndexEntry, kRows> index;
  for (size_t row = 0; row < kRows; ++row) index[row] = {Packed(kCommands[row].key), row};
  std::ranges::sort(index, {}, &IndexEntry::key);
  return index;
}();

static_assert(std::ranges::adjacent_find(kIndex, {}, &IndexEntry::key) == kIndex.end(),
              "two rows have one key");

constexpr auto kHasDistinctHashes = [](const auto& row) {
  return std::ranges::all_of(row.params,
                             [](const Param& param) { return (param.attr & ~kVendor) < 32; });
};

static_assert(std::ranges::all_of(kCommands, kHasDistinctHashes) &&
                  std::ranges::all_of(vendor::kExtensions, kHasDistinctHashes),
              "HashAttribute needs more room");

constexpr bool GivesBrokerAnFd(const Command& command) {
  const auto may_be_fd = [](const Param& one) {
    return one.kind == Kind::kFd || one.kind == Kind::kNew;
  };
  return command.executor == Executor::kBroker && std::ranges::any_of(command.params, may_be_fd);
}
static_assert(std::ranges::none_of(kCommands, GivesBrokerAnFd),
              "the broker must not hand the kernel an fd number that the program chose");

constexpr bool IsSound(const Extension& extension) {
  const auto* row = std::ranges::find(kCommands, extension.command, &Command::key);
  const auto is_output = [](const Param& param) { return param.kind == Kind::kOut; };
  return row != kCommands.end() &&
         (row->executor == Executor::kCaller || std::ranges::all_of(extension.params, is_output));
}
static_assert(std::ranges::all_of(vendor::kExtensions, IsSound),
              "a vendor extends only commands that exist, and adds no input to the broker's");

template <typename Table, typename Predicate>
const auto* FindIf(const Table& table, Predicate predicate) {
  const auto* found = std::ranges::find_if(table, predicate);
  return found == table.end() ? nullptr : found;
}

}  // namespace

const Command* FindCommand(Key key) {
  const auto* found = std::ranges::lower_bound(kIndex, Packed(key), {}, &IndexEntry::key);
  return found != kIndex.end() && found->key == Packed(key) ? &kCommands[found->row] : nullptr;
}

const Extension* FindExtension(uint32_t driver, Key command) {
  return FindIf(vendor::kExtensions, [&](const Extension& extension) {
    return extension.driver == driver && extension.command == command;
  });
}

const Vendor* FindVendor(uint32_t driver) {
  return FindIf(vendor::kVendors, [&](const Vendor& row) { return row.driver == driver; });
}

std::span<const Command> AllCommands() { return kCommands; }
std::span<const Vendor> AllVendors() { return vendor::kVendors; }

}  // namespace rdmashim::verbs
