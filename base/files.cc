#include "base/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <memory>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/unique_fd.h"

namespace rdmashim {
namespace {

std::vector<std::string> List(const std::string& path, bool folders_only) {
  std::vector<std::string> names;
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(path.c_str()), closedir);
  while (const dirent* entry = folder ? readdir(folder.get()) : nullptr) {
    const std::string_view name = entry->d_name;
    if (name != "." && name != ".." && (!folders_only || entry->d_type == DT_DIR)) {
      names.emplace_back(name);
    }
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace

std::string ReadAttribute(const std::string& path) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file) return "";
  std::array<char, 4096> text;
  const ssize_t size = std::max<ssize_t>(read(file.get(), text.data(), text.size()), 0);
  return {text.data(), std::find(text.data(), text.data() + size, '\n')};
}

bool Exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

uint64_t InodeOf(const std::string& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 ? status.st_ino : 0;
}

std::vector<std::string> ListFolder(const std::string& path) { return List(path, false); }
std::vector<std::string> ListSubfolders(const std::string& path) { return List(path, true); }

// The kernel resolves a path in one call, where realpath makes one for each name.
std::string Canonical(const std::string& path) {
  const UniqueFd file(open(path.c_str(), O_PATH | O_CLOEXEC));
  if (!file) return "";
  std::array<char, PATH_MAX> text;
  const ssize_t size =
      readlink(absl::StrCat("/proc/self/fd/", file.get()).c_str(), text.data(), text.size());
  return {text.data(), static_cast<size_t>(std::max<ssize_t>(size, 0))};
}

absl::StatusOr<std::string> ReadWholeFile(const std::string& path, size_t most) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> chunk{};
  ssize_t size = -1;
  while (file && text.size() < most && (size = read(file.get(), chunk.data(), chunk.size())) > 0) {
    text.append(chunk.data(), static_cast<size_t>(size));
  }
  if (size < 0) return absl::ErrnoToStatus(errno, "cannot read " + path);
  return text;
}

UniqueFd OpenInRoot(int root, const std::string& path, int flags) {
  open_how how = {
      .flags = static_cast<uint64_t>(flags | O_CLOEXEC), .mode = 0, .resolve = RESOLVE_IN_ROOT};
  // It fails with EAGAIN if a mount or a rename, anywhere, may have misled a "..".
  for (int attempt = 0; attempt < 8; ++attempt) {
    UniqueFd file(syscall(SYS_openat2, root, path.c_str(), &how, sizeof how));
    if (file || errno != EAGAIN) return file;
  }
  return {};
}

bool WriteAll(int fd, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(fd, text.data(), text.size()));
    if (written < 0) return false;
    text.remove_prefix(static_cast<size_t>(written));
  }
  return true;
}

absl::Status WritePrivateFile(const std::string& path, std::string_view text) {
  const UniqueFd file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (file && WriteAll(file.get(), text)) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot write " + path);
}

std::optional<dev_t> NodeNumber(int fd) {
  struct stat status {};
  if (fstat(fd, &status) != 0 || !S_ISCHR(status.st_mode)) return std::nullopt;
  return status.st_rdev;
}

std::vector<std::pair<unsigned, std::string>> ParseDeviceList(const std::string& text) {
  std::vector<std::pair<unsigned, std::string>> devices;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    if (line == "Block devices:") break;
    const std::pair<std::string, std::string> fields = absl::StrSplit(line, ' ', absl::SkipEmpty());
    if (unsigned number = 0; absl::SimpleAtoi(fields.first, &number))
      devices.emplace_back(number, fields.second);
  }
  return devices;
}

}  // namespace rdmashim
