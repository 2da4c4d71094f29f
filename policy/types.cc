#include "policy/types.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "policy/hosts.h"
#include "policy/identity.h"
#include "policy/values.h"

namespace rdmashim::policy {
namespace {

using Text = const std::string&;

constexpr uint64_t kFullMember = 0x8000;  // a bit of a P_Key

// Reading an entry of the file.

template <typename T>
absl::Status Append(const absl::StatusOr<T>& parsed, std::vector<T>& list) {
  if (parsed.ok()) list.push_back(*parsed);
  return parsed.status();
}

template <typename T>
absl::Status AddBits(const absl::StatusOr<T>& parsed, Draft& draft) {
  draft.value.number |= parsed.value_or(0);
  return parsed.status();
}

absl::Status ReadVersion(const KeyRow& row, Text text, Draft& draft) {
  draft.value.number = *row.default_value;
  if (text == absl::StrCat(*row.default_value)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(*row.default_value, ", the only version that this rdmashim reads"));
}

absl::Status ReadWord(const KeyRow& row, Text text, Draft& draft) {
  return AddBits(ParseWord(text, row.syntax.words), draft);
}

absl::Status ReadAccepted(const KeyRow& row, Text text, Draft& draft) {
  const std::string plain(absl::StripAsciiWhitespace(text));
  if (plain.size() >= 3 && plain.find_first_not_of("0123456789.") == std::string::npos &&
      !absl::StrContains("." + plain + ".", "..")) {
    // Intersecting two layers compares every pair of versions.
    constexpr size_t kMostVersions = 100;
    draft.value.entries.push_back(plain);
    if (draft.value.entries.size() <= kMostVersions) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat(
        "at most ", kMostVersions, " driver versions; name a whole branch, as in \"610\""));
  }
  const absl::Status word = ReadWord(row, text, draft);
  return word.ok() ? word
                   : absl::InvalidArgumentError(
                         absl::StrCat(word.message(), ", or a quoted NVIDIA driver version"));
}

absl::Status ReadName(Text text, const char* expected, Draft& draft) {
  Text name = draft.value.entries.emplace_back(absl::StripAsciiWhitespace(text));
  const bool bad = name.empty() || std::ranges::any_of(name, absl::ascii_iscntrl);
  return bad ? absl::InvalidArgumentError(expected) : absl::OkStatus();
}

absl::Status ReadLogFile(const KeyRow& /*row*/, Text text, Draft& draft) {
  const std::string syslog(kSyslog);
  const bool is_syslog = absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(text), syslog);
  return ReadName(is_syslog ? syslog : text, "a path, or \"syslog\"", draft);
}

absl::Status ReadDevice(const KeyRow& /*row*/, Text text, Draft& draft) {
  // GPUs go by index and NICs do not, so a bare number would silently match no device.
  return ReadName(ParseNumber(text, UINT64_MAX).ok() ? "" : text,
                  "quoted names, globs or PCI addresses", draft);
}

absl::Status ReadGpu(const KeyRow& /*row*/, Text text, Draft& draft) {
  return Append(ParseGpu(text), draft.value.entries);
}

// Labels are case-sensitive, unlike the other entries.
absl::Status ReadPods(absl::string_view entry, Draft& draft) {
  // Each may cost the node's agent a watch.
  constexpr size_t kMostPodEntries = 16;
  if (++draft.pod_entries > kMostPodEntries) {
    return absl::InvalidArgumentError(
        absl::StrCat("at most ", kMostPodEntries,
                     " \"pods:\" entries; join some, as in \"pods:ns/app in (a,b)\""));
  }
  return Append(NormalizePods(entry.substr(strlen(kPodPeers))), draft.value.entries);
}

absl::Status ReadAddress(const KeyRow& row, Text text, Draft& draft) {
  const bool peer = row.syntax.type == Type::kPeers;
  const absl::string_view written = absl::StripAsciiWhitespace(text);
  if (peer && absl::StartsWithIgnoreCase(written, kPodPeers)) return ReadPods(written, draft);
  Text plain = draft.value.entries.emplace_back(absl::AsciiStrToLower(written));
  if (peer && plain.starts_with("lid:")) return Append(ParseLids(plain.substr(4)), draft.numbers);
  if (peer && plain.starts_with(kHostPeers))
    return CountHostList(plain.substr(kHostPeers.size()), draft.host_names);
  if (peer && NamesOwners(plain)) return absl::OkStatus();
  if (peer && plain == kSelfPeers) {
    draft.value.self = true;
    return absl::OkStatus();
  }
  absl::Status status = Append(ParsePrefix(plain), draft.addresses);
  if (status.ok() || !peer || absl::StrContains(plain, '/')) return status;
  return absl::InvalidArgumentError(absl::StrCat(
      status.message(), R"(; "host:NAME" for a node; "lid:N" for a LID; "self"; "job"; )",
      R"("namespace"; "account"; "user"; or "pods:NAMESPACE/SELECTOR")"));
}

absl::Status ReadNumber(const KeyRow& row, Text text, Draft& draft) {
  const absl::StatusOr<uint64_t> number = ParseNumber(text, row.syntax.most);
  if (!number.ok()) return number.status();
  draft.numbers.emplace_back(*number, *number);
  draft.value.entries.push_back(ValueOf({.key = row.key, .value = *number}));
  return absl::OkStatus();
}

// The tools print P_Keys in hexadecimal, some of them without the "0x". TOML defines a bare number
// as decimal, so that is in doubt only where it looks like a full member's key.
absl::Status ReadPkey(const KeyRow& row, Text text, Draft& draft) {
  const std::string plain(absl::StripAsciiWhitespace(text));
  const absl::StatusOr<uint64_t> hex = ParseNumber("0x" + plain, UINT16_MAX);
  const absl::StatusOr<uint64_t> decimal = ParseNumber(plain, UINT16_MAX);
  if (!hex.ok() || hex == decimal || (!draft.quoted && *hex < kFullMember)) {
    return ReadNumber(row, text, draft);
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "keys that cannot be misread; write 0x", plain, " for the hexadecimal that the tools print",
      decimal.ok() ? absl::StrFormat(", or 0x%04x if it is decimal", *decimal) : ""));
}

// NVIDIA's headers and rdmashim's messages give classes and controls in hexadecimal.
absl::Status ReadHexNumber(const KeyRow& row, Text text, Draft& draft) {
  const std::string plain = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  if (!draft.quoted || plain.starts_with("0x")) return ReadNumber(row, text, draft);
  return absl::InvalidArgumentError("hexadecimal numbers that begin with 0x");
}

absl::Status ReadCount(const KeyRow& /*row*/, Text text, Draft& draft) {
  return AddBits(ParseNumber(text, UINT64_MAX), draft);
}

absl::Status ReadSize(const KeyRow& /*row*/, Text text, Draft& draft) {
  return AddBits(ParseSize(text), draft);
}

absl::Status ReadMapEntry(const KeyRow& row, Text text, Draft& draft) {
  const uint64_t most = row.syntax.most;
  const std::string name =
      absl::AsciiStrToLower(absl::StripAsciiWhitespace(draft.name.value_or("other")));
  const absl::StatusOr<uint64_t> asked = ParseNumber(name, most);
  const absl::StatusOr<uint64_t> used = ParseNumber(text, most);
  if (!used.ok() || (!asked.ok() && name != "other")) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a number up to ", most,
        ", or a table from what is asked to what is used, as in { 0 = 3, other = 5 }"));
  }
  std::vector<std::string>& entries = draft.value.entries;
  const std::string head = !draft.name ? "" : asked.ok() ? absl::StrCat(*asked, " = ") : "other = ";
  if (std::ranges::any_of(entries, [&](Text entry) { return entry.starts_with(head); }))
    return absl::InvalidArgumentError("only one entry for " + name);
  entries.push_back(absl::StrCat(head, *used));

  std::vector<uint8_t>& map = draft.value.map;
  while (map.size() <= most) map.push_back(static_cast<uint8_t>(map.size()));
  for (uint64_t one = 0; one <= most; ++one) {
    if (asked.ok() ? one == *asked : std::ranges::count(draft.numbers, std::pair(one, one)) == 0)
      map[one] = static_cast<uint8_t>(*used);
  }
  if (asked.ok()) draft.numbers.emplace_back(*asked, *asked);
  return absl::OkStatus();
}

absl::Status ReadGidChoice(const KeyRow& /*row*/, Text text, Draft& draft) {
  Text plain =
      draft.value.entries.emplace_back(absl::AsciiStrToLower(absl::StripAsciiWhitespace(text)));
  draft.value.self |= plain == "auto";
  absl::Status status =
      plain == "auto" ? absl::OkStatus() : Append(ParsePrefix(plain), draft.addresses);
  if (status.ok() || absl::StrContains(plain, '/')) return status;
  return absl::InvalidArgumentError(
      R"("auto", or a prefix such as "10.20.0.0/16"; an index differs from host to host)");
}

// Intersecting two layers.

void CommonBits(Value& ours, const Value& theirs) { ours.number &= theirs.number; }

void CommonAccepted(Value& ours, const Value& theirs) {
  CommonBits(ours, theirs);
  std::erase_if(ours.entries, [&](Text version) { return !ListsDriver(theirs, version); });
}

void CommonRanges(Value& ours, const Value& theirs) {
  ours.addresses.Intersect(theirs.addresses);
  ours.numbers.Intersect(theirs.numbers);
}

void Lower(Value& ours, const Value& theirs) { ours.number = std::min(ours.number, theirs.number); }

// Comparing with a need.

bool HasDevice(const Value& value, const Need& need) {
  return std::ranges::any_of(value.entries, [&](Text pattern) {
    return DeviceMatches(pattern, need.device, need.pci_address);
  });
}

bool HasGpu(const Value& value, const Need& need) {
  return std::ranges::any_of(value.entries,
                             [&](Text pattern) { return GpuMatches(pattern, need); });
}

bool HasWord(const Value& value, const Need& need) { return (value.number & need.value) != 0; }

bool InRanges(const Value& value, const Need& need) {
  if (need.self && value.self) return true;
  if (need.job && std::ranges::find(value.entries, kJobPeers) != value.entries.end()) return true;
  if (!need.names.empty() && std::ranges::any_of(value.entries, [&](Text entry) {
        return entry != kSelfPeers && HasName(need.names, entry);
      }))
    return true;
  return need.address ? value.addresses.contains(*need.address)
                      : value.numbers.contains(need.value);
}

// Full membership of a partition includes limited membership.
bool HasPkey(const Value& value, const Need& need) {
  return value.numbers.contains(need.value) || value.numbers.contains(need.value | kFullMember);
}

bool IsOn(const Value& value, const Need& /*need*/) { return value.number != 0; }
bool WithinLimit(const Value& value, const Need& need) { return need.value <= value.number; }
bool Never(const Value& /*value*/, const Need& /*need*/) { return false; }

// A need's value as text, and back.

std::string ShowDevice(const Need& need) { return std::string(need.device); }
std::string ShowNumber(const Need& need) { return absl::StrCat(need.value); }
std::string ShowPkey(const Need& need) { return absl::StrFormat("0x%04x", need.value); }
std::string ShowHex(const Need& need) { return absl::StrFormat("0x%x", need.value); }
std::string ShowSize(const Need& need) { return FormatSize(need.value); }
std::string ShowTrue(const Need& /*need*/) { return "true"; }

std::string ShowWords(const Need& need) {
  return absl::StrJoin(WordsIn(static_cast<uint32_t>(need.value), RowOf(need.key).syntax.words),
                       "|");
}

std::string ShowLevel(const Need& need) {
  const std::span<const Word> words = RowOf(need.key).syntax.words;
  const auto word = std::ranges::find(words, need.value, &Word::value);
  return word == words.end() ? ShowNumber(need) : word->name.c_str();
}

std::string ShowAddress(const Need& need) {
  return need.address ? FormatAddress(*need.address) : absl::StrCat("lid:", need.value);
}

bool TakeValue(const absl::StatusOr<uint64_t>& parsed, Need& need) {
  need.value = parsed.value_or(0);
  return parsed.ok();
}

bool TakeNumber(Text text, Need& need) {
  const uint64_t most = RowOf(need.key).syntax.most;
  return TakeValue(ParseNumber(text, most != 0 ? most : UINT16_MAX), need);
}

bool TakeSize(Text text, Need& need) { return TakeValue(ParseSize(text), need); }
bool TakeNothing(Text /*text*/, Need& /*need*/) { return true; }

bool TakeDevice(Text text, Need& need) {
  need.device = text;
  return !text.empty();
}

bool TakeWords(Text text, Need& need) {
  for (const absl::string_view word : absl::StrSplit(text, '|')) {
    need.value |= ParseWord(word, RowOf(need.key).syntax.words).value_or(0);
  }
  return need.value != 0;
}

bool TakeLevel(Text text, Need& need) {
  const auto level = ParseWord(text, RowOf(need.key).syntax.words);
  need.value = level.value_or(0);
  return level.ok();
}

bool TakeAddress(Text text, Need& need) {
  if (text.starts_with("lid:")) return need.key == Key::kPeers && TakeNumber(text.substr(4), need);
  const auto range = ParsePrefix(text);
  if (range.ok()) need.address = range->first;
  return range.ok() && range->first == range->second;
}

constexpr const char* kLacksText = "$0 does not have \"$1\"; to allow this, add it";
constexpr const char* kLacksNumber = "$0 does not have $1; to allow this, add it";
constexpr const char* kLacksRow =
    "rdmashim's tables lack $1 for this driver; to allow it, add it to $0";
// The remedy is never to add the device, which may be another tenant's.
constexpr const char* kLacksDevice =
    "$0 leaves out $1; use a device that `rdmashim topo` lists in this sandbox";
constexpr const char* kIsOff = "$0 is off; to allow this, set it to true";
constexpr const char* kTooLow = "$0 is $2; to allow this, set it to $1";
constexpr const char* kOverLimit =
    "the sandbox's quota $0 is $2, and this would make $1; free some, or raise it";

// clang-format off
constexpr auto kTypes = std::to_array<TypeRow>({
    {Type::kVersion, Form::kScalar, Shown::kNothing, false, ReadVersion, nullptr},
    {Type::kChoice, Form::kScalar, Shown::kNothing, true, ReadWord, nullptr},
    {Type::kFlag, Form::kScalar, Shown::kBoolean, false, ReadWord, nullptr},
    {Type::kAccept, Form::kList, Shown::kNothing, true, ReadAccepted, CommonAccepted},
    {Type::kLogFile, Form::kString, Shown::kNothing, true, ReadLogFile, nullptr},
    {Type::kMap, Form::kTable, Shown::kEntries, false, ReadMapEntry, nullptr},
    {Type::kGidChoice, Form::kList, Shown::kEntries, true, ReadGidChoice, nullptr},
    {Type::kDeviceNames, Form::kList, Shown::kEntries, true, ReadDevice, nullptr,
         HasDevice, ShowDevice, TakeDevice, kLacksDevice},
    {Type::kGpuIds, Form::kList, Shown::kEntries, false, ReadGpu, nullptr,
         HasGpu, ShowNumber, TakeNumber, kLacksDevice},
    {Type::kWords, Form::kList, Shown::kWords, true, ReadWord, CommonBits,
         HasWord, ShowWords, TakeWords, kLacksText},
    {Type::kPeers, Form::kList, Shown::kEntries, true, ReadAddress, nullptr,
         InRanges, ShowAddress, TakeAddress, kLacksText},
    {Type::kAddresses, Form::kList, Shown::kEntries, true, ReadAddress, CommonRanges,
         InRanges, ShowAddress, TakeAddress, kLacksText},
    {Type::kPkeys, Form::kList, Shown::kEntries, false, ReadPkey, nullptr,
         HasPkey, ShowPkey, TakeNumber, kLacksNumber},
    {Type::kNumbers, Form::kList, Shown::kEntries, false, ReadNumber, CommonRanges,
         InRanges, ShowNumber, TakeNumber, kLacksNumber},
    {Type::kHexNumbers, Form::kList, Shown::kEntries, false, ReadHexNumber, nullptr,
         InRanges, ShowHex, TakeNumber, kLacksRow},
    {Type::kSwitch, Form::kScalar, Shown::kBoolean, false, ReadWord, CommonBits,
         IsOn, ShowTrue, TakeNothing, kIsOff},
    {Type::kLevel, Form::kScalar, Shown::kLevel, false, ReadWord, Lower,
         WithinLimit, ShowLevel, TakeLevel, kTooLow},
    {Type::kMostObjects, Form::kScalar, Shown::kNumber, false, ReadCount, Lower,
         WithinLimit, ShowNumber, TakeSize, kOverLimit},
    {Type::kMostBytes, Form::kScalar, Shown::kNumber, true, ReadSize, Lower,
         WithinLimit, ShowSize, TakeSize, kOverLimit},
    {Type::kFixed, Form::kScalar, Shown::kNothing, false, nullptr, nullptr,
         Never, ShowNumber, TakeNothing},
});
// clang-format on

static_assert(std::ranges::all_of(kKeys,
                                  [](const KeyRow& row) {
                                    return kTypes.at(static_cast<size_t>(row.syntax.type)).type ==
                                           row.syntax.type;
                                  }),
              "each type has a row, in the order of the enum");

}  // namespace

Value Draft::Finish() && {
  value.set_in_file = true;
  value.addresses = RangeSet(std::move(addresses));
  value.numbers = RangeSet(std::move(numbers));
  return std::move(value);
}

const TypeRow& TypeOf(Key key) { return kTypes[static_cast<size_t>(RowOf(key).syntax.type)]; }

std::string ValueOf(const Need& need) { return TypeOf(need.key).format(need); }

std::string LiteralOf(const Need& level) {
  const std::string word = ValueOf(level);
  return ParseWord(word, kBooleans).ok() ? word : "\"" + word + "\"";
}

std::optional<Need> ParseNeed(const std::string& key, const std::string& value) {
  const auto* row = std::ranges::find(kKeys, key, &KeyRow::name);
  if (row == kKeys.end() || !row->IsRule()) return std::nullopt;
  Need need = {.key = row->key};
  return TypeOf(need.key).parse(value, need) ? std::optional(need) : std::nullopt;
}

bool ListsDriver(const Value& accept, const std::string& version) {
  return (accept.number & kNvidiaDriver) != 0 || std::ranges::any_of(accept.entries, [&](Text one) {
           return (version + ".").starts_with(one + ".");
         });
}

}  // namespace rdmashim::policy
