#include "control/ended.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/files.h"

namespace rdmashim::control {
namespace {

constexpr int kEndedVersion = 1;

// Reads the first line. Nothing if the file is another user's, or has just been removed.
std::optional<Entry> ReadHead(std::istream& file, const std::string& sandbox) try {
  std::string line;
  std::getline(file, line);
  const Json head = Json::parse(line);
  return Entry{{head.at("owner"), head.at("selectors")},
               sandbox,
               true,
               head.at("version") != kEndedVersion || head.at("protocol") != kProtocol};
} catch (const Json::exception&) {
  return std::nullopt;
}

struct Kept {
  std::string path;
  std::string tenant;
  size_t bytes;
  absl::Time written;
};

// The oldest first.
std::vector<Kept> ListKept(const std::string& folder) {
  std::vector<Kept> kept;
  for (const std::string& name : ListFolder(folder)) {
    const std::string path = absl::StrCat(folder, "/", name);
    struct stat facts {};
    if (stat(path.c_str(), &facts) != 0) continue;
    std::ifstream file(path);
    const Json owner = ReadHead(file, name).value_or(Entry()).owner;
    kept.push_back({path, absl::StrCat(owner.value("user", ""), "/", owner.value("namespace", "")),
                    static_cast<size_t>(facts.st_size), absl::TimeFromTimespec(facts.st_mtim)});
  }
  std::ranges::sort(kept, {}, &Kept::written);
  return kept;
}

void MakeRoom(const std::string& folder, size_t new_bytes) {
  std::vector<Kept> kept = ListKept(folder);
  while (!kept.empty()) {
    size_t bytes = new_bytes;
    for (const Kept& one : kept) bytes += one.bytes;
    const bool are_too_large = bytes > kMostBytesOfEnded;
    if (!are_too_large && kept.size() < kMostEndedSandboxes) return;
    std::map<std::string, size_t> shares;
    for (const Kept& one : kept) shares[one.tenant] += are_too_large ? one.bytes : 1;
    const auto victim =
        std::ranges::max_element(kept, {}, [&](const Kept& one) { return shares[one.tenant]; });
    unlink(victim->path.c_str());
    kept.erase(victim);
  }
}

absl::StatusOr<Message> ReadSnapshot(std::istream& file, const Entry& entry) {
  if (entry.other_protocol) {
    return absl::UnimplementedError(
        "it has ended under another release of rdmashim; give its audit log to `why --from`");
  }
  std::optional<Message> message = Decode(std::string(std::istreambuf_iterator<char>(file), {}));
  auto* const snapshot = message ? std::get_if<Snapshot>(&*message) : nullptr;
  if (snapshot == nullptr)
    return absl::DataLossError("its last snapshot is damaged; give its audit log to `why --from`");
  snapshot->recalled_ms = absl::ToUnixMillis(absl::Now());
  return *std::move(message);
}

}  // namespace

absl::Status KeepLastSnapshot(const std::string& sandbox, const Ownership& ownership,
                              const std::string& encoded, const std::string& folder) {
  if (encoded.size() > kMostBytesOfLastSnapshot)
    return absl::OutOfRangeError("the last snapshot is too large to keep; use `why --from`");
  const Json head = {{"version", kEndedVersion},
                     {"protocol", kProtocol},
                     {"owner", ownership.owner},
                     {"selectors", ownership.selectors}};
  const std::string bytes = absl::StrCat(Dump(head), "\n", encoded);
  if (mkdir(folder.c_str(), 0700) == 0) chmod(folder.c_str(), 0755);
  MakeRoom(folder, bytes.size());
  // The file gets its name only once it is whole.
  const UniqueFd file(open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600));
  if (file) LetRead(file.get(), ownership.reader);
  if (file && WriteAll(file.get(), bytes) &&
      linkat(AT_FDCWD, absl::StrCat("/proc/self/fd/", file.get()).c_str(), AT_FDCWD,
             absl::StrCat(folder, "/", sandbox).c_str(), AT_SYMLINK_FOLLOW) == 0)
    return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot keep the last snapshot in " + folder);
}

std::vector<Reply> RecallEnded(absl::FunctionRef<bool(const Entry&)> is_wanted,
                               const std::string& folder) {
  std::vector<Reply> replies;
  for (const std::string& sandbox : ListFolder(folder)) {
    std::ifstream file(absl::StrCat(folder, "/", sandbox), std::ios::binary);
    const std::optional<Entry> entry = ReadHead(file, sandbox);
    if (entry && is_wanted(*entry)) replies.push_back({*entry, 0, ReadSnapshot(file, *entry)});
  }
  return replies;
}

}  // namespace rdmashim::control
