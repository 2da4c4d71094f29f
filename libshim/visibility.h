// Whether a path leads to, or through, something that the sandbox does not have.
//
// The kernel resolves every path, so links, "..", fds and the working folder mean what they always
// do. The shim only asks it where a name leads, and only if the name looks like a hidden one.
#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>

#include "base/unique_fd.h"
#include "libshim/process.h"
#include "sysfs_overlay/view.h"

namespace rdmashim::shim {

inline constinit const sysfs::View kEmptyView{};
inline constinit const sysfs::View* view = &kEmptyView;  // set by the constructor

// Without the file, as when the broker is dead, nothing is hidden.
void LoadView(const UniqueFd& file);

// None of these changes errno.

// Whether the first `size` bytes of `path` name something hidden.
bool LeadsToHidden(int folder, const char* path, size_t size);

bool IsHiddenFrom(int folder, const char* path, const char* name);

// `path` may be null.
inline bool IsHidden(int folder, const char* path) {
  if (path == nullptr) return false;
  for (const char* name = path; *name != '\0'; ++name) {
    if (*name == '/') continue;
    if (view->names.MayStart(name[0], name[1])) [[unlikely]] {
      return IsHiddenFrom(folder, path, name);
    }
    while (name[1] != '/' && name[1] != '\0') ++name;
  }
  return false;
}

// For a name that was just read from a folder. Must be shown every entry, "." included.
bool IsHiddenEntry(int folder, const char* name, uint64_t inode);

// For a call that must not be made on a hidden path: the empty one fails with ENOENT.
inline const char* Shown(int folder, const char* path) {
  return IsHidden(folder, path) ? "" : path;
}

// Whether a call's path may be examined after it failed so. After these errors it may be a bad
// pointer, or name nothing.
inline bool FoundSomething(int error) {
  return error != ENOENT && error != EFAULT && error != ENAMETOOLONG && error != EINVAL &&
         error != ERANGE;
}

// For a call that has no effects: it is made first, so that a bad pointer is the kernel's to find.
// `path_error` is one more errno that shows that the kernel has read the path.
template <typename Result>
Result UnlessHidden(Result result, int folder, const char* path, int path_error = 0) {
  const bool path_was_read = result >= 0 || FoundSomething(errno) || errno == path_error;
  if (!path_was_read || !IsHidden(folder, path)) [[likely]] {
    return result;
  }
  errno = ENOENT;
  return -1;
}

inline bool SetsGid() {
  const Process* const process = Process::Peek();
  const protocol::Mailbox* const mailbox = process == nullptr ? nullptr : process->mailbox.load();
  return view->sets_gid || (mailbox != nullptr && mailbox->sets_gid);
}

// If `fd` is a sysfs file of a GID, makes it that of the slot which the sandbox has at that index.
// For a GID that the policy hides, that is an empty one.
void EditGidFile(int fd, const char* path);

}  // namespace rdmashim::shim
