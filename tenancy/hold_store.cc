#include "tenancy/hold_store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <map>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/credentials.h"
#include "base/files.h"
#include "base/status_macros.h"
#include "control/client.h"
#include "control/state_folders.h"
#include "tenancy/restrack.h"

namespace rdmashim::tenancy {
namespace {

constexpr const char* kUsersHolds = "/dev/shm";
constexpr const char* kUserPrefix = "rdmashim-holds-";
constexpr const char* kHolderVersion = "1";
// Any user can make folders there.
constexpr size_t kMostFoldersOfAUser = 2;
constexpr size_t kMostUsersFolders = 256;

std::string NameOfHold(const control::Aim& aim) {
  const auto text = [](const control::Address& one) {
    const absl::string_view gid(reinterpret_cast<const char*>(one.gid.data()), one.gid.size());
    return absl::StrCat("-", absl::BytesToHexString(gid), ".", one.lid);
  };
  // Most of a job's aims have the same addresses, and each connect needs a name or three.
  static thread_local control::Aim last;
  static thread_local std::string addresses;
  if (addresses.empty() || aim.source != last.source || aim.peer != last.peer) {
    addresses = text(aim.source) + text(aim.peer);
    last = aim;
  }
  return absl::StrCat(aim.peer_qp, addresses);
}

std::optional<Holder> ReadHold(int folder, const std::string& name) {
  std::array<char, PATH_MAX> text;  // NOLINT(*-member-init): it is about to be filled
  const ssize_t size = readlinkat(folder, name.c_str(), text.data(), text.size());
  return size < 0 ? std::nullopt : Holder::Decode({text.data(), static_cast<size_t>(size)});
}

// Tells whether a hold still has its QP. The kernel is asked only about a dead broker's, and it
// gives no peer's address, so a QP that is aimed at that number anywhere keeps the hold.
class Survivors {
 public:
  bool Keep(const Holder& holder, bool is_imposed, uint32_t peer_qp) {
    if (is_imposed && !Exists(absl::StrCat(control::kRegistry, "/", holder.sandbox))) return false;
    if (holder.broker == 0) return is_imposed;
    if (IsRunning(holder.broker) || (holder.program != 0 && IsRunning(holder.program))) return true;
    if (!qps_) ReadQps();
    return std::ranges::any_of(*qps_, [&](const TrackedQp& qp) {
      return qp.is_live && !qp.of_kernel && (qp.is_xrc || qp.peer_qp == peer_qp);
    });
  }

 private:
  static bool IsRunning(pid_t process) {
    return !IsGone(process) && !Credentials::Read(process).value_or(Credentials()).exited;
  }

  void ReadQps() {
    Restrack restrack;
    qps_.emplace();
    for (const host::RdmaDevice& device : host::ListRdmaDevices()) {
      if (const std::optional<uint32_t> index = restrack.IndexOf(device))
        std::ranges::copy(restrack.Qps(*index), std::back_inserter(*qps_));
    }
  }

  std::optional<std::vector<TrackedQp>> qps_;
};

}  // namespace

int64_t BootNanoseconds() {
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  return absl::ToInt64Nanoseconds(absl::DurationFromTimespec(now));
}

std::string Holder::Encode() const {
  std::string text = absl::StrCat(kHolderVersion, " ", sandbox, " ", broker, " ", program, " ", qp,
                                  " ", second, " ", peer_sandbox, " ", names);
  if (text.size() >= PATH_MAX) text.resize(text.size() - names.size());
  return text;
}

std::optional<Holder> Holder::Decode(std::string_view text) {
  constexpr size_t kFields = 8;
  std::array<absl::string_view, kFields> fields;
  size_t count = 0;
  for (const absl::string_view field : absl::StrSplit(absl::string_view(text.data(), text.size()),
                                                      absl::MaxSplits(' ', kFields - 1)))
    fields[count++] = field;
  if (count != kFields || fields[0] != kHolderVersion) return std::nullopt;
  Holder holder = {.sandbox = std::string(fields[1]),
                   .peer_sandbox = std::string(fields[6]),
                   .names = std::string(fields[7])};
  const bool fits = absl::SimpleAtoi(fields[2], &holder.broker) && holder.broker >= 0 &&
                    absl::SimpleAtoi(fields[3], &holder.program) && holder.program >= 0 &&
                    absl::SimpleAtoi(fields[4], &holder.qp) &&
                    absl::SimpleAtoi(fields[5], &holder.second) &&
                    std::ranges::all_of(holder.sandbox, absl::ascii_isxdigit);
  return fits ? std::optional(std::move(holder)) : std::nullopt;
}

// Another user may have taken the usual name, and could remove what is put there.
absl::Status HoldStore::OpenFolder() {
  constexpr int kTries = 4;
  const std::string usual = kind_ == Kind::kVoluntary
                                ? absl::StrCat(kUsersHolds, "/", kUserPrefix, geteuid())
                                : kImposedHolds;
  if (kind_ != Kind::kVoluntary && mkdir(control::kStateRoot, 0) == 0)
    chmod(control::kStateRoot, 0711);
  path_ = usual;
  for (int tries = 0; tries < kTries; ++tries) {
    if (mkdir(path_.c_str(), 0700) != 0 && errno != EEXIST) break;
    folder_ = UniqueFd(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    if (!folder_ && errno == ENOENT) continue;
    struct stat status {};
    if (folder_ && fstat(folder_.get(), &status) == 0 && status.st_uid == geteuid() &&
        fchmod(folder_.get(), 0711) == 0) {
      is_listing_settled_ = false;
      return absl::OkStatus();
    }
    if (kind_ == Kind::kVoluntary) path_ = absl::StrCat(usual, "-", absl::GetCurrentTimeNanos());
  }
  absl::Status status = absl::ErrnoToStatus(errno, "cannot make " + path_);
  folder_ = {};
  return status;
}

void HoldStore::ListOtherFolders() {
  struct stat status {};
  if (stat(kUsersHolds, &status) != 0) return;
  const absl::Time changed = absl::TimeFromTimespec(status.st_ctim);
  if (is_listing_settled_ && changed == absl::TimeFromTimespec(listed_change_)) return;
  // A second change within one tick of the kernel's clock would leave the time as it is.
  constexpr absl::Duration kLongestTick = absl::Milliseconds(20);
  is_listing_settled_ = absl::AbsDuration(absl::Now() - changed) > kLongestTick;
  listed_change_ = status.st_ctim;
  users_folders_.clear();
  std::map<uid_t, size_t> counts;
  for (const std::string& name : ListFolder(kUsersHolds)) {
    if (!name.starts_with(kUserPrefix) || users_folders_.size() == kMostUsersFolders) continue;
    UniqueFd folder(open(absl::StrCat(kUsersHolds, "/", name).c_str(),
                         O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    if (folder && fstat(folder.get(), &status) == 0 &&
        (kind_ != Kind::kVoluntary || status.st_uid != geteuid()) &&
        ++counts[status.st_uid] <= kMostFoldersOfAUser)
      users_folders_.push_back(std::move(folder));
  }
}

// Two claimants that have both found it left over must not remove each other's new one.
absl::Status HoldStore::RemoveIfStill(const std::string& name, const Holder& holder) {
  for (int waits = 1000; flock(folder_.get(), LOCK_EX | LOCK_NB) != 0; usleep(1000)) {
    if (--waits == 0) return absl::UnavailableError("another process keeps " + path_ + " locked");
  }
  const absl::Cleanup unlock = [this] { flock(folder_.get(), LOCK_UN); };
  if (ReadHold(folder_.get(), name).value_or(Holder()).Encode() == holder.Encode())
    unlinkat(folder_.get(), name.c_str(), 0);
  return absl::OkStatus();
}

absl::StatusOr<HoldStore::Claimed> HoldStore::Claim(const control::Aim& aim,
                                                    const Holder& claimant) {
  using enum Claimed::Outcome;
  const bool is_imposed = kind_ != Kind::kVoluntary;
  const std::string name = NameOfHold(aim);
  Survivors survivors;
  constexpr int kMostRaces = 16;
  for (int races = 0;; ++races) {
    if (!folder_) RETURN_IF_ERROR(OpenFolder());
    if (symlinkat(claimant.Encode().c_str(), folder_.get(), name.c_str()) == 0) break;
    if ((errno != EEXIST && errno != ENOENT) || races == kMostRaces)
      return absl::ErrnoToStatus(errno, "cannot write to " + path_);
    if (errno == ENOENT) {
      folder_ = {};  // a broker that has ended found it empty
      continue;
    }
    std::optional<Holder> holder = ReadHold(folder_.get(), name);
    const bool is_own = holder && (holder->sandbox == claimant.sandbox);
    if (!is_own && !(holder && survivors.Keep(*holder, is_imposed, aim.peer_qp))) {
      RETURN_IF_ERROR(RemoveIfStill(name, holder.value_or(Holder())));
      continue;
    }
    // All of a user's voluntary sandboxes are one owner.
    if (is_imposed && !is_own) return Claimed{kRival, *holder, true};
    return HeedOtherFolders(aim, name, {kOwnAlready, *std::move(holder), is_imposed});
  }
  return HeedOtherFolders(aim, name, {kMade});
}

std::optional<HoldStore::Claimed> HoldStore::ClaimReserved(const control::Aim& aim,
                                                           const std::string& sandbox) {
  if (!folder_ && !OpenFolder().ok()) return std::nullopt;
  const std::string name = NameOfHold(aim);
  std::optional<Holder> holder = ReadHold(folder_.get(), name);
  if (!holder || holder->sandbox != sandbox || holder->broker != 0) return std::nullopt;
  return HeedOtherFolders(aim, name, {Claimed::Outcome::kOwnAlready, *std::move(holder), true});
}

HoldStore::Claimed HoldStore::HeedOtherFolders(const control::Aim& aim, const std::string& name,
                                               Claimed claimed) {
  using enum Claimed::Outcome;
  if (kind_ == Kind::kImposedAlone) return claimed;
  Survivors survivors;
  const auto is_rival = [&](int folder, const std::string& path, bool of_imposed) {
    const std::optional<Holder> holder = ReadHold(folder, path);
    if (!holder || !survivors.Keep(*holder, of_imposed, aim.peer_qp)) return false;
    if (claimed.outcome == kMade) Release(aim);
    claimed = {kRival, *holder, of_imposed};
    return true;
  };
  ListOtherFolders();
  std::ignore = (kind_ == Kind::kVoluntary &&
                 is_rival(AT_FDCWD, absl::StrCat(kImposedHolds, "/", name), true)) ||
                std::ranges::any_of(users_folders_, [&](const UniqueFd& folder) {
                  return is_rival(folder.get(), name, false);
                });
  return claimed;
}

std::optional<Holder> HoldStore::Read(const control::Aim& aim) {
  std::optional<Holder> holder = ReadHold(folder_.get(), NameOfHold(aim));
  // The folder that is open may have been removed, and another made.
  if (holder || !OpenFolder().ok()) return holder;
  return ReadHold(folder_.get(), NameOfHold(aim));
}

void HoldStore::Release(const control::Aim& aim) {
  unlinkat(folder_.get(), NameOfHold(aim).c_str(), 0);
}

absl::Status HoldStore::Replace(const control::Aim& aim, const Holder& successor) {
  const std::string draft = absl::StrCat(".", getpid());
  unlinkat(folder_.get(), draft.c_str(), 0);
  if (symlinkat(successor.Encode().c_str(), folder_.get(), draft.c_str()) == 0 &&
      renameat(folder_.get(), draft.c_str(), folder_.get(), NameOfHold(aim).c_str()) == 0)
    return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot write to " + path_);
}

absl::Status HoldStore::Evict(const control::Aim& aim, const Claimed& rival, const Holder& claimant,
                              Kind kind) {
  control::Entry entry = {{}, rival.holder.sandbox, rival.is_imposed};
  // Within one folder the hold passes on in one step, or the rival could claim it again first.
  const bool passes_on = rival.is_imposed && kind != Kind::kVoluntary;
  const std::vector<control::Reply> replies =
      control::Ask({std::move(entry)}, control::Yield{aim, passes_on ? claimant.Encode() : ""});
  return replies.empty() ? absl::OkStatus() : replies[0].answer.status();
}

void HoldStore::Tidy() {
  if (!OpenFolder().ok()) return;
  Survivors survivors;
  for (const std::string& name : ListFolder(path_)) {
    const Holder holder = ReadHold(folder_.get(), name).value_or(Holder());
    uint32_t peer_qp = 0;
    if (absl::SimpleAtoi(name.substr(0, name.find('-')), &peer_qp) &&
        !survivors.Keep(holder, kind_ != Kind::kVoluntary, peer_qp))
      RemoveIfStill(name, holder).IgnoreError();
  }
  RemoveFolderIfEmpty();
}

void HoldStore::RemoveFolderIfEmpty() {
  if (!path_.empty() && rmdir(path_.c_str()) == 0) folder_ = {};
}

void TidyImposedHolds() {
  if (Exists(kImposedHolds)) HoldStore(HoldStore::Kind::kImposedAlone).Tidy();
}

void ForgetEnded() {
  const std::vector<std::string> before = ListFolder(control::kRegistry);
  control::ForgetEnded();
  if (ListFolder(control::kRegistry) != before) TidyImposedHolds();
}

}  // namespace rdmashim::tenancy
