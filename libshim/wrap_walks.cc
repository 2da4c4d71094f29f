// scandir, glob, ftw and fts. Inside libc they list folders by calls that no wrapper sees.
#include <dirent.h>
#include <fcntl.h>
#include <fts.h>
#include <ftw.h>
#include <glob.h>
#include <sys/stat.h>

#include <array>
#include <climits>
#include <cstdio>
#include <cstring>
#include <utility>

#include "base/unique_fd.h"
#include "libshim/next.h"
#include "libshim/result.h"
#include "libshim/visibility.h"

namespace rdmashim::shim {
namespace {

// libc's callbacks take no argument of the caller's, so the innermost call's state is the thread's.
template <typename State>
class Current {
 public:
  explicit Current(State& state) : outer_(std::exchange(state_, &state)) {}
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current() { state_ = outer_; }

  // Runs a callback. One that it made may have been left by longjmp or an exception.
  template <typename Work>
  static int With(Work work) {
    State* const state = state_;
    const int result = work(*state);
    state_ = state;
    return result;
  }

 private:
  [[gnu::tls_model("initial-exec")]] static inline thread_local State* state_ = nullptr;
  State* outer_;
};

[[gnu::noinline]] bool IsHiddenBelow(int at, const char* folder, const char* name) {
  std::array<char, PATH_MAX> path;
  const int size = snprintf(path.data(), path.size(), "%s/%s", folder, name);
  return size < PATH_MAX && LeadsToHidden(at, path.data(), static_cast<size_t>(size));
}

using Select = int (*)(const dirent*);

struct Scan {
  int at;
  const char* path;
  Select select;
  bool watched = false;
};

int SelectShown(const dirent* entry) {
  return Current<Scan>::With([entry](Scan& scan) {
    if (strcmp(entry->d_name, ".") == 0) scan.watched = view->Watches(entry->d_ino);
    if ((scan.watched || view->names.Matches(entry->d_name)) &&
        IsHiddenBelow(scan.at, scan.path, entry->d_name)) {
      return 0;
    }
    return scan.select == nullptr ? 1 : scan.select(entry);
  });
}

using Visit = int (*)(const char*, const struct stat*, int, FTW*);

struct Walk {
  Visit visit;
  bool takes_actions;  // whether the caller passed FTW_ACTIONRETVAL too
  int origin;          // what the paths are relative to
  int result = 0;
};

int VisitShown(const char* path, const struct stat* status, int type, FTW* place) {
  return Current<Walk>::With([&](Walk& walk) -> int {
    if (IsHidden(walk.origin, path)) return type == FTW_D ? FTW_SKIP_SUBTREE : FTW_CONTINUE;
    const int result = walk.visit(path, status, type, place);
    if (walk.takes_actions || result == 0) return result;
    walk.result = result;
    return FTW_STOP;
  });
}

template <typename Real>
int WalkShown(Real& real, const char* path, Visit visit, int fds, int flags) {
  const bool moves = (flags & FTW_CHDIR) != 0 && path[0] != '/';
  const UniqueFd origin(moves ? Syscall(SYS_openat, AT_FDCWD, ".", O_PATH | O_CLOEXEC) : -1);
  Walk walk = {visit, (flags & FTW_ACTIONRETVAL) != 0, origin ? origin.get() : AT_FDCWD};
  const Current<Walk> current(walk);
  const int result = real(Shown(AT_FDCWD, path), VisitShown, fds, flags | FTW_ACTIONRETVAL);
  return walk.result != 0 ? walk.result : result;
}

using PlainVisit = int (*)(const char*, const struct stat*, int);

int VisitShownPlainly(const char* path, const struct stat* status, int type) {
  return Current<PlainVisit>::With(
      [&](PlainVisit visit) { return IsHidden(AT_FDCWD, path) ? 0 : visit(path, status, type); });
}

// Before glibc 2.27 glob never used gl_lstat, so a program that old leaves it unset.
enum class GlobVersion : uint8_t { kOld, kCurrent };

template <typename Real>
int GlobShown(Real& real, GlobVersion version, const char* pattern, int flags, void* on_error,
              glob_t* found) {
  if (found == nullptr) return real(pattern, flags, on_error, found);
  const bool ours = (flags & GLOB_ALTDIRFUNC) == 0;
  // With these, glob lists through the wrappers.
  if (ours) {
    found->gl_opendir = [](const char* path) -> void* { return opendir(path); };
    found->gl_readdir = [](void* folder) { return readdir(static_cast<DIR*>(folder)); };
    found->gl_closedir = [](void* folder) { closedir(static_cast<DIR*>(folder)); };
    found->gl_stat = [](const char* path, struct stat* to) { return stat(path, to); };
    found->gl_lstat = [](const char* path, struct stat* to) { return lstat(path, to); };
  }
  const auto given = found->gl_lstat;
  if (!ours && version == GlobVersion::kOld) found->gl_lstat = found->gl_stat;
  const int result = real(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
  found->gl_lstat = given;
  if (ours) found->gl_flags &= ~GLOB_ALTDIRFUNC;
  return result;
}

// A root that is hidden is reported as one that does not exist.
void MarkMissing(FTSENT* root) {
  root->fts_info = FTS_NS;
  root->fts_errno = ENOENT;
}

template <typename Real>
FTSENT* ReadShown(Real& real, FTS* tree) {
  while (true) {
    FTSENT* const entry = real(tree);
    if (entry == nullptr || !IsHidden(AT_FDCWD, entry->fts_accpath)) return entry;
    if (entry->fts_level == FTS_ROOTLEVEL) {
      MarkMissing(entry);
      return entry;
    }
    if (entry->fts_info == FTS_D) fts_set(tree, entry, FTS_SKIP);
  }
}

// The list is libc's to free, so the hidden entries move to its front, where the caller never is.
FTSENT* SkipHiddenChildren(FTS* tree, FTSENT* first) {
  if (first == nullptr || first->fts_level == FTS_ROOTLEVEL) return first;
  FTSENT* hidden = nullptr;
  FTSENT** hidden_end = &hidden;
  for (FTSENT** link = &first; *link != nullptr;) {
    FTSENT* const entry = *link;
    const char* const name = entry->fts_name;
    if (view->names.Matches(name) && IsHiddenBelow(AT_FDCWD, tree->fts_cur->fts_accpath, name)) {
      *link = entry->fts_link;
      *std::exchange(hidden_end, &entry->fts_link) = entry;
    } else {
      link = &entry->fts_link;
    }
  }
  *hidden_end = first;
  tree->fts_child = hidden;
  return first;
}

}  // namespace

#define RDMASHIM_WRAP_WALKS(bits)                                                                 \
  RDMASHIM_WRAP(int, scandir##bits, (const char* path, void* list, Select select, void* order)) { \
    Scan scan = {AT_FDCWD, path, select};                                                         \
    const Current<Scan> current(scan);                                                            \
    return real_scandir##bits(Shown(AT_FDCWD, path), list, SelectShown, order);                   \
  }                                                                                               \
  RDMASHIM_WRAP(int, scandirat##bits,                                                             \
                (int at, const char* path, void* list, Select select, void* order)) {             \
    Scan scan = {at, path, select};                                                               \
    const Current<Scan> current(scan);                                                            \
    return real_scandirat##bits(at, Shown(at, path), list, SelectShown, order);                   \
  }                                                                                               \
  RDMASHIM_WRAP(int, glob##bits,                                                                  \
                (const char* pattern, int flags, void* on_error, glob_t* found)) {                \
    return GlobShown(real_glob##bits, GlobVersion::kCurrent, pattern, flags, on_error, found);    \
  }                                                                                               \
  RDMASHIM_WRAP(int, nftw##bits, (const char* path, Visit visit, int fds, int flags)) {           \
    return WalkShown(real_nftw##bits, path, visit, fds, flags);                                   \
  }                                                                                               \
  RDMASHIM_WRAP(int, ftw##bits, (const char* path, PlainVisit visit, int fds)) {                  \
    const Current<PlainVisit> current(visit);                                                     \
    return real_ftw##bits(Shown(AT_FDCWD, path), VisitShownPlainly, fds);                         \
  }                                                                                               \
  RDMASHIM_WRAP(FTSENT*, fts##bits##_read, (FTS * tree)) {                                        \
    return ReadShown(real_fts##bits##_read, tree);                                                \
  }                                                                                               \
  RDMASHIM_WRAP(FTSENT*, fts##bits##_children, (FTS * tree, int options)) {                       \
    return SkipHiddenChildren(tree, real_fts##bits##_children(tree, options));                    \
  }

RDMASHIM_WRAP_WALKS()
RDMASHIM_WRAP_WALKS(64)

extern "C" [[gnu::visibility("default")]] int old_glob(const char* pattern, int flags,
                                                       void* on_error, glob_t* found) {
  return GlobShown(real_glob, GlobVersion::kOld, pattern, flags, on_error, found);
}
#ifdef __x86_64__
__asm__(".symver old_glob, glob@GLIBC_2.2.5; .symver old_glob, glob64@GLIBC_2.2.5");
#else
__asm__(".symver old_glob, glob@GLIBC_2.17; .symver old_glob, glob64@GLIBC_2.17");
#endif

}  // namespace rdmashim::shim
