#include "agent/link/keys.h"

#include <fcntl.h>
#include <openssl/sha.h>
#include <sys/random.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/site_file.h"
#include "base/status_macros.h"

namespace rdmashim::agent {
namespace {

constexpr absl::string_view kKeyPrefix = "rdmashim-key-";
constexpr absl::string_view kKeyVersion = "1:";
constexpr const char* kKeyRemedy =
    "; copy the site's key file here, or make the first with `rdmashim-agent key`";

std::string HexOf(const uint8_t* bytes, size_t size) {
  return absl::BytesToHexString({reinterpret_cast<const char*>(bytes), size});
}

absl::StatusOr<SiteKey> ParseKey(absl::string_view line) {
  if (!absl::ConsumePrefix(&line, kKeyPrefix))
    return absl::InvalidArgumentError(absl::StrCat("is no key", kKeyRemedy));
  if (!absl::ConsumePrefix(&line, kKeyVersion))
    return absl::InvalidArgumentError("is a key of another version; upgrade rdmashim");
  SiteKey key;
  if (line.size() != 2 * key.size() || !std::ranges::all_of(line, absl::ascii_isxdigit))
    return absl::InvalidArgumentError("does not end in 64 hexadecimal digits; copy the file again");
  std::ranges::copy(absl::HexStringToBytes(line), key.begin());
  return key;
}

}  // namespace

absl::StatusOr<SiteKey> NewKey() {
  SiteKey key;
  if (getentropy(key.data(), key.size()) != 0)
    return absl::ErrnoToStatus(errno, "cannot get random bytes");
  return key;
}

std::string KeyName(const SiteKey& key) {
  constexpr size_t kNameBytes = 8;
  const std::string text = "name of " + KeyFileText({key});
  std::array<uint8_t, SHA256_DIGEST_LENGTH> hash{};
  SHA256(reinterpret_cast<const uint8_t*>(text.data()), text.size(), hash.data());
  return HexOf(hash.data(), kNameBytes);
}

std::string KeyFileText(const SiteKeys& keys) {
  std::string text;
  for (const SiteKey& key : keys)
    absl::StrAppend(&text, kKeyPrefix, kKeyVersion, HexOf(key.data(), key.size()), "\n");
  return text;
}

absl::StatusOr<SiteKeys> ParseKeys(std::string_view text) {
  SiteKeys keys;
  int number = 0;
  for (absl::string_view line : absl::StrSplit(absl::string_view(text.data(), text.size()), '\n')) {
    ++number;
    // On any line, as `cat` may have joined two files.
    absl::ConsumePrefix(&line, "\xef\xbb\xbf");
    line = absl::StripAsciiWhitespace(line);
    if (line.empty() || line[0] == '#') continue;
    const absl::StatusOr<SiteKey> key = ParseKey(line);
    if (!key.ok())
      return absl::InvalidArgumentError(absl::StrCat("line ", number, " ", key.status().message()));
    keys.push_back(*key);
  }
  if (keys.empty()) return absl::InvalidArgumentError(absl::StrCat("it has no key", kKeyRemedy));
  return keys;
}

absl::StatusOr<SiteKeys> ReadKeyFile(const std::string& path) {
  struct stat file {};
  if (stat(path.c_str(), &file) != 0) {
    const absl::Status status = absl::ErrnoToStatus(errno, "cannot read " + path);
    return absl::Status(status.code(), absl::StrCat(status.message(), kKeyRemedy));
  }
  if (!S_ISREG(file.st_mode))
    return absl::InvalidArgumentError(absl::StrCat(path, " is no plain file", kKeyRemedy));
  if (file.st_uid != geteuid() || (file.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    return absl::PermissionDeniedError(
        absl::StrCat("other users have access to ", path, "; give it the owner ", geteuid(),
                     " and the mode 600, and change the key if they may have read it"));
  }
  ASSIGN_OR_RETURN(const std::string text, ReadSiteFile(path, kMostKeyFileBytes));
  absl::StatusOr<SiteKeys> keys = ParseKeys(text);
  if (keys.ok()) return keys;
  return absl::InvalidArgumentError(absl::StrCat(path, ": ", keys.status().message()));
}

absl::Status MakeKeyFile(const std::string& path) {
  ASSIGN_OR_RETURN(const SiteKey key, NewKey());
  const auto failure = [&] { return absl::ErrnoToStatus(errno, "cannot make " + path); };
  // Users' brokers read the folder's other files, whatever root's umask is.
  const std::filesystem::path folder = std::filesystem::path(path).parent_path();
  if (mkdir(folder.c_str(), 0755) == 0 && chmod(folder.c_str(), 0755) != 0) return failure();

  std::string draft = path + ".XXXXXX";
  const UniqueFd file(mkostemp(draft.data(), O_CLOEXEC));
  if (!file) return failure();
  absl::Status status;
  if (!WriteAll(file.get(), KeyFileText({key})) || fsync(file.get()) != 0 ||
      link(draft.c_str(), path.c_str()) != 0)
    status = failure();
  unlink(draft.c_str());
  if (!absl::IsAlreadyExists(status)) return status;
  return absl::AlreadyExistsError(
      path + " is there already; a site has one key, so copy that file to the other nodes");
}

}  // namespace rdmashim::agent
