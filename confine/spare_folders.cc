#include "confine/spare_folders.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "base/files.h"

namespace rdmashim::confine {
namespace {

constexpr int kSpares = 12;
constexpr const char* kSparesPrefix = ".rdmashim-";

// 0 if there is no such folder.
uint64_t MountOf(const char* path) {
  struct statx status {};
  return statx(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, STATX_MNT_ID, &status) == 0 ? status.stx_mnt_id
                                                                                : 0;
}

// A rename cannot leave its mount.
std::string PlaceForSpares() {
  for (const char* folder : {"/var/tmp", "/tmp"}) {
    if (MountOf(folder) == MountOf("/")) return absl::StrCat(folder, "/");
  }
  return "/";
}

// Empty if it is another's, or in use.
UniqueFd LockOwnFolder(const std::string& path) {
  UniqueFd folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  struct stat status {};
  const bool ours = folder && fstat(folder.get(), &status) == 0 && status.st_uid == geteuid() &&
                    flock(folder.get(), LOCK_EX | LOCK_NB) == 0;
  return ours ? std::move(folder) : UniqueFd();
}

// It removes nothing but empty folders, whatever a program has put there.
void RemoveSpares(const UniqueFd& folder, const std::string& path) {
  if (!folder) return;
  for (int i = 0; i < kSpares; ++i) unlinkat(folder.get(), absl::StrCat(i).c_str(), AT_REMOVEDIR);
  rmdir(path.c_str());
}

}  // namespace

void SpareFolders::RemoveStale() {
  if (access("/", W_OK) != 0) return;
  const std::string place = PlaceForSpares();
  for (const std::string& name : ListSubfolders(place)) {
    if (name.starts_with(kSparesPrefix)) RemoveSpares(LockOwnFolder(place + name), place + name);
  }
}

SpareFolders SpareFolders::Make() {
  SpareFolders spares;
  if (access("/", W_OK) != 0) return spares;
  RemoveStale();
  const std::string place = PlaceForSpares();
  // Another broker that starts may take a folder for a stale one before it is locked.
  for (int attempt = 0; attempt < 3; ++attempt) {
    std::string path = absl::StrCat(place, kSparesPrefix, "XXXXXX");
    UniqueFd lock = mkdtemp(path.data()) == nullptr ? UniqueFd() : LockOwnFolder(path);
    int made = 0;
    while (lock && made < kSpares && mkdirat(lock.get(), absl::StrCat(made).c_str(), 0700) == 0)
      ++made;
    if (made == 0) {
      rmdir(path.c_str());
      continue;
    }
    spares.path_ = path;
    spares.lock_ = std::move(lock);
    break;
  }
  return spares;
}

std::vector<std::string> SpareFolders::Paths() const {
  std::vector<std::string> paths;
  for (int i = 0; lock_ && i < kSpares; ++i) paths.push_back(absl::StrCat(path_, "/", i));
  return paths;
}

void SpareFolders::Remove() const { RemoveSpares(lock_, path_); }

}  // namespace rdmashim::confine
