// Each wrapped path call against libc's own, in one confined process.
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fts.h>
#include <ftw.h>
#include <glob.h>
#include <gmock/gmock.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <filesystem>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "tests/guest/fixture.h"
#include "tests/guest/rdma.h"

namespace rdmashim::test {
namespace {

RDMASHIM_GUEST_SUITE(PathCalls);

// Finds a function in libc itself, or as a program would.
struct Library {
  template <typename Result, typename... Args>
  Result Call(const std::string& name, Args... args) const {
    static std::map<std::pair<void*, std::string>, void*> found;
    void*& function = found[{handle, name}];
    if (function == nullptr) function = dlsym(handle, name.c_str());
    for (const char* version : {"GLIBC_2.2.5", "GLIBC_2.4"}) {  // __xstat's family
      if (function == nullptr) function = dlvsym(handle, name.c_str(), version);
    }
    return reinterpret_cast<Result (*)(Args...)>(function)(args...);
  }
  void* handle;
};

// A path as a whole, and relative to a folder.
struct Place {
  const char* path;
  int folder;
  const char* relative;
};

std::string Failure() { return absl::StrCat("errno ", errno); }

std::string OfFd(int fd) {
  const UniqueFd file(fd);
  struct stat status {};
  if (!file || fstat(fd, &status) != 0) return Failure();
  std::array<char, 256> text{};
  const ssize_t size = read(fd, text.data(), text.size() - 1);
  return absl::StrCat(status.st_ino, " ", size < 0 ? Failure() : text.data(), " ",
                      std::filesystem::read_symlink(absl::StrCat("/proc/self/fd/", fd)).native());
}

std::string OfStream(FILE* stream) {
  if (stream == nullptr) return Failure();
  std::string result = OfFd(dup(fileno(stream)));
  std::ignore = fclose(stream);
  return result;
}

using Results = std::map<std::string, std::string>;

void CallOpens(const Library& libc, const Place& place, Results& results) {
  for (const std::string bits : {"", "64"}) {
    for (const std::string& name : {"open" + bits, "__open" + bits + "_2"}) {
      results[name] = OfFd(libc.Call<int>(name, place.path, O_RDONLY));
    }
    for (const std::string& name : {"openat" + bits, "__openat" + bits + "_2"}) {
      results[name] = OfFd(libc.Call<int>(name, place.folder, place.relative, O_RDONLY));
    }
    results["fopen" + bits] = OfStream(libc.Call<FILE*>("fopen" + bits, place.path, "r"));
  }
  FILE* stream = fopen("/dev/null", "r");
  results["freopen"] = OfStream(libc.Call<FILE*>("freopen", place.path, "r", stream));
  results["openat -1"] = OfFd(libc.Call<int>("openat", -1, place.path, O_PATH | O_NOFOLLOW));
}

void CallQueries(const Library& libc, const Place& place, Results& results) {
  const auto [path, folder, relative] = place;
  struct stat status {};
  const auto stat_by = [&](const std::string& name, auto... args) {
    results[name] = libc.Call<int>(name, args...) != 0
                        ? Failure()
                        : absl::StrCat(status.st_ino, " ", status.st_mode);
  };
  for (const std::string bits : {"", "64"}) {
    stat_by("stat" + bits, path, &status);
    stat_by("lstat" + bits, path, &status);
    stat_by("fstatat" + bits, folder, relative, &status, 0);
    stat_by("__xstat" + bits, 1, path, &status);
    stat_by("__lxstat" + bits, 1, path, &status);
    stat_by("__fxstatat" + bits, 1, folder, relative, &status, AT_SYMLINK_NOFOLLOW);
  }
  alignas(8) std::array<char, PATH_MAX> to{};
  const auto plain = [&](const std::string& name, auto... args) {
    const int result = libc.Call<int>(name, args...);
    results[name] = result < 0 ? Failure() : absl::StrCat(result);
  };
  plain("statx", folder, relative, 0, STATX_INO, to.data());
  plain("statvfs", path, to.data());
  plain("statfs", path, to.data());
  for (const char* name : {"access", "eaccess", "euidaccess"}) plain(name, path, W_OK);
  plain("faccessat", folder, relative, R_OK, 0);
  plain("lgetxattr", path, "user.x", to.data(), to.size());
  plain("listxattr", path, to.data(), to.size());
  plain("readlink", path, to.data(), to.size());
  plain("readlinkat", folder, relative, to.data(), to.size());
  plain("__readlink_chk", path, to.data(), to.size(), to.size());
  plain("__readlinkat_chk", folder, relative, to.data(), to.size(), to.size());
  static const int watcher = inotify_init();
  plain("inotify_add_watch", watcher, path, IN_DELETE);
  const auto resolved = [&](const std::string& name, auto... args) {
    const char* result = libc.Call<char*>(name, path, args...);
    results[name] = result == nullptr ? Failure() : result;
  };
  resolved("realpath", nullptr);
  resolved("__realpath_chk", to.data(), to.size());
  resolved("canonicalize_file_name");
  results["chdir"] = libc.Call<int>("chdir", path) != 0 ? Failure() : getcwd(to.data(), to.size());
}

std::vector<std::string> visited;

// One name for each line, from each way to list a folder.
Results List(const Library& libc, const char* path) {
  Results results;
  const auto finish = [&](const std::string& name, bool worked) {
    results[name] = worked ? absl::StrJoin(visited, "\n") : Failure();
    visited.clear();
  };
  for (const std::string name : {"readdir", "readdir64", "readdir_r", "getdents64"}) {
    DIR* folder = libc.Call<DIR*>("opendir", path);
    for (dirent64 room{}, *entry = nullptr; folder != nullptr;
         visited.emplace_back(entry->d_name)) {
      if (name == "readdir_r") {
        libc.Call<int>(name, folder, &room, &entry);
      } else if (name == "getdents64") {  // with room for one entry
        entry = libc.Call<ssize_t>(name, dirfd(folder), &room, size_t{47}) > 0 ? &room : nullptr;
      } else {
        entry = libc.Call<dirent64*>(name, folder);
      }
      if (entry == nullptr) break;
    }
    finish(name, folder != nullptr && closedir(folder) == 0);
  }
  dirent** list = nullptr;
  for (const std::string name : {"scandir", "scandirat64"}) {
    const int count = name == "scandir"
                          ? libc.Call<int>(name, path, &list, nullptr, alphasort)
                          : libc.Call<int>(name, AT_FDCWD, path, &list, nullptr, alphasort);
    for (int i = 0; i < count; ++i) visited.emplace_back(list[i]->d_name);
    finish(name, count >= 0);
  }
  return results;
}

int Note(const char* path, const struct stat* /*status*/, int /*type*/) {
  visited.emplace_back(path);
  return 0;
}

Results Walk(const Library& libc, const char* path) {
  Results results;
  const auto finish = [&](const std::string& name) {
    results[name] = absl::StrJoin(std::exchange(visited, {}), "\n");
  };
  for (const int flags : {int{FTW_PHYS}, FTW_PHYS | FTW_DEPTH | FTW_CHDIR}) {
    EXPECT_EQ(libc.Call<int>("nftw", path, Note, 4, flags), 0);
    finish(absl::StrCat("nftw ", flags));
  }
  glob_t found{};
  libc.Call<int>("glob", absl::StrCat(path, "/*/*").c_str(), 0, nullptr, &found);
  visited.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  finish("glob");
  for (const int flags : {FTS_PHYSICAL, FTS_PHYSICAL | FTS_NOCHDIR}) {
    std::array<const char*, 2> roots = {path, nullptr};
    FTS* tree = libc.Call<FTS*>("fts_open", roots.data(), flags, nullptr);
    while (const FTSENT* entry = libc.Call<FTSENT*>("fts_read", tree)) {
      visited.emplace_back(entry->fts_path);
      if (entry->fts_level > 0 || entry->fts_info != FTS_D) continue;
      for (FTSENT* one = libc.Call<FTSENT*>("fts_children", tree, 0); one; one = one->fts_link) {
        visited.emplace_back(one->fts_name);
      }
    }
    fts_close(tree);
    finish(absl::StrCat("fts ", flags));
  }
  return results;
}

Results CallAll(const Library& libc, const std::string& path) {
  static const int top = open("/sys", O_RDONLY);
  const Place place = {path.c_str(), top, path.c_str() + path.find("sys/") + 4};
  Results results = List(libc, path.c_str());
  CallOpens(libc, place, results);
  CallQueries(libc, place, results);
  return results;
}

Library Own() { return {dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD)}; }
constexpr Library kWrapped = {RTLD_DEFAULT};

// Every path of a device, but of its thousand like GID slots only the first few.
std::vector<std::string> PathsOf(const std::string& number) {
  const std::string device = "/sys/class/infiniband/rxe" + number;
  std::vector<std::string> paths = {
      device,
      device + "/absent",
      device + "/node_guid/x",
      "//sys/class//infiniband/./rxe" + number + "/ports/../node_type",
      device + "/../../net/rd0/mtu",
      "/usr/../sys/devices/virtual/infiniband/rxe" + number + "/",
      "/sys/dev/char/231:19" + std::to_string(2 + std::stoi(number))};
  for (const std::string& top : {device, "/sys/class/infiniband_verbs/uverbs" + number}) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(top)) {
      const std::string name = entry.path().filename();
      if (isdigit(name[0]) == 0 || std::stoi(name) < 3) paths.push_back(entry.path());
    }
  }
  return paths;
}

TEST_P(PathCalls, AGrantedDevicesPathsGiveLibcsOwnResults) {
  Confined(kOnlyRxe0, [] {
    ASSERT_NE(dlsym(Own().handle, "stat"), dlsym(RTLD_DEFAULT, "stat"));
    const std::vector<std::string> paths = PathsOf("0");
    EXPECT_GT(paths.size(), 60);
    for (const std::string& path : paths) {
      if (path.ends_with("/subsystem")) continue;  // it lists the other device
      EXPECT_EQ(CallAll(kWrapped, path), CallAll(Own(), path)) << path;
    }
  });
}

TEST_P(PathCalls, AHiddenDevicesPathsAreAbsentToEveryCall) {
  Confined(kOnlyRxe0, [] {
    for (std::string path : PathsOf("0")) {
      if (path.find("counters/") != std::string::npos) continue;
      for (const char* name : {"rxe0", "uverbs0", ":192"}) {
        if (const size_t at = path.find(name); at != std::string::npos) {
          ++path[at + strlen(name) - 1];
        }
      }
      for (const auto& [call, result] : CallAll(kWrapped, path)) {
        EXPECT_EQ(result, absl::StrCat("errno ", ENOENT)) << call << " " << path;
      }
    }
    EXPECT_THAT(CallAll(Own(), "/sys/class/infiniband/rxe1/node_type")["open"],
                testing::HasSubstr("CA"));
  });
}

TEST_P(PathCalls, ListsAndWalksLackTheHiddenDeviceAndNothingElse) {
  Confined(kOnlyRxe0, [] {
    ASSERT_EQ(chdir("/sys/devices"), 0);
    for (const char* path : {"/sys/class/infiniband_verbs", "virtual/infiniband_verbs"}) {
      for (const auto lister : {List, Walk}) {
        const Results wrapped = lister(kWrapped, path);
        for (const auto& [call, text] : lister(Own(), path)) {
          std::vector<std::string> lines = absl::StrSplit(text, '\n');
          EXPECT_GT(std::erase_if(
                        lines, [](const auto& line) { return line.find("uverbs1") != line.npos; }),
                    0)
              << call;
          EXPECT_EQ(wrapped.at(call), absl::StrJoin(lines, "\n")) << call << " " << path;
        }
      }
    }
    EXPECT_EQ(nftw(
                  "/sys/class/infiniband", [](auto...) { return 2; }, 4, FTW_PHYS),
              2);
    EXPECT_EQ(ErrorOf(ftw("/sys/class/infiniband/rxe1", Note, 4)), ENOENT);
  });
}

TEST_P(PathCalls, ABadPointerIsTheKernelsToFind) {
  NativeAndConfined(kOnlyRxe0, [](bool /*confined*/) {
    struct stat status {};
    for (const char* bad : {static_cast<const char*>(nullptr), reinterpret_cast<const char*>(8)}) {
      EXPECT_EQ(ErrorOf(kWrapped.Call<int>("open", bad, O_RDONLY)), EFAULT);
      EXPECT_EQ(ErrorOf(kWrapped.Call<int>("stat", bad, &status)), EFAULT);
      EXPECT_EQ(ErrorOf(kWrapped.Call<int>("access", bad, R_OK)), EFAULT);
    }
  });
}

TEST_P(PathCalls, APathThatIsNoneOfOursCostsNoSystemCall) {
  Confined(kOnlyRxe0, [] {
    std::filesystem::create_directories("a/b");
    // Judging a path begins with an openat.
    BreakSyscall(SYS_openat, kKillProcess);
    struct stat status {};
    for (const char* path : {"/usr/lib", "a/b/../b", "/sys/devices/system/cpu/cpu0", "/dev/null"}) {
      EXPECT_EQ(stat(path, &status), 0) << path;
    }
    const pid_t child = fork();
    if (child == 0) _exit(stat("/sys/class/infiniband/rxe0", &status));
    int result = 0;
    waitpid(child, &result, 0);
    EXPECT_EQ(WTERMSIG(result), SIGSYS);
  });
}

}  // namespace
}  // namespace rdmashim::test
