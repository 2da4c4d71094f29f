// quirks NAME: does one lawful thing that few programs do, and prints what came of it.
#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <string_view>

extern "C" int old_glob(const char*, int, void*, glob_t*);
#ifdef __x86_64__
__asm__(".symver old_glob, glob@GLIBC_2.2.5");
#else
__asm__(".symver old_glob, glob@GLIBC_2.17");
#endif

namespace {

// The flag outlives the exec, at which $SHIM is first loaded.
void BecomeSubreaper() {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  execl("/bin/sh", "sh", "-c", "LD_PRELOAD=$SHIM exec \"$QUIRKS\" reap", nullptr);
}

void Reap() {
  alarm(10);
  if (fork() == 0) _exit(0);
  int reaped = 0;
  while (wait(nullptr) > 0) ++reaped;
  int reaps = 0;
  prctl(PR_GET_CHILD_SUBREAPER, &reaps);
  printf("reaped %d, and reaps %d\n", reaped, reaps);
}

void FilterIoctl() {
  scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
  seccomp_rule_add(filter, SCMP_ACT_ERRNO(ENOSYS), SCMP_SYS(ioctl), 0);
  if (seccomp_load(filter) == 0) execlp("echo", "echo", "ran", nullptr);
}

// As GNU make did, with no gl_lstat.
void GlobAsOfOld() {
  glob_t found{};
  found.gl_opendir = [](const char* path) -> void* { return opendir(path); };
  found.gl_readdir = [](void* folder) { return readdir(static_cast<DIR*>(folder)); };
  found.gl_closedir = [](void* folder) { closedir(static_cast<DIR*>(folder)); };
  found.gl_stat = [](const char* path, struct stat* to) { return stat(path, to); };
  printf("%d ", old_glob("/dev/null", GLOB_ALTDIRFUNC, nullptr, &found));
  if (symlink("nowhere", "dangling") != 0) return;
  printf("%d ", old_glob("dangling", 0, nullptr, &found));
  printf("%d\n", glob("dangling", 0, nullptr, &found));
}

// The kernel finds the other argument wrong before it reads the path.
void PassWildPaths() {
  const auto* wild =
      static_cast<char*>(mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  const auto show = [](long result) { printf("%d ", result < 0 ? errno : 0); };
  struct stat status {};
  std::array<char, 8> buffer{};
  show(access(wild, -1));
  show(fstatat(AT_FDCWD, wild, &status, -1));
  show(readlink(wild, buffer.data(), 0));
  show(open(wild, O_TMPFILE | O_RDONLY, 0));
  show(getxattr(wild, "", buffer.data(), buffer.size()));
  show(stat(wild, &status));
  show(open(wild, O_RDONLY));
}

struct Quirk {
  std::string_view name;
  void (*run)();
};
constexpr auto kQuirks = std::to_array<Quirk>({
    {"subreaper", BecomeSubreaper},
    {"reap", Reap},
    {"filter", FilterIoctl},
    {"glob", GlobAsOfOld},
    {"wild", PassWildPaths},
});

}  // namespace

int main(int argc, char** argv) {
  const auto* quirk = std::ranges::find(kQuirks, argc == 2 ? argv[1] : "", &Quirk::name);
  if (quirk == kQuirks.end()) return 2;
  quirk->run();
}
