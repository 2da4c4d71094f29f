#include "libshim/visibility.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <climits>
#include <cstdio>
#include <cstring>
#include <tuple>

#include "control/launch.h"
#include "libshim/channel.h"
#include "libshim/device_fds.h"
#include "libshim/result.h"
#include "libshim/user_memory.h"
#include "policy/rules.h"

namespace rdmashim::shim {
namespace {

// Room for any path in /sys.
using ShortPath = std::array<char, 512>;

// Empty if it is too long to be in /sys.
std::string_view PathOf(int fd, ShortPath& path) {
  std::array<char, 48> link;
  std::ignore = snprintf(link.data(), link.size(), "/proc/thread-self/fd/%d", fd);
  const Result size = Syscall(SYS_readlinkat, AT_FDCWD, link.data(), path.data(), path.size());
  if (size < 0 || static_cast<size_t>(size) == path.size()) return {};
  path[static_cast<size_t>(size)] = '\0';
  return {path.data(), static_cast<size_t>(size)};
}

bool Judge(int folder, const char* path) {
  UniqueFd found(Syscall(SYS_openat, folder, path, O_PATH | O_CLOEXEC));
  // A link that dangles is judged by where it stands.
  if (!found) found = UniqueFd(Syscall(SYS_openat, folder, path, O_PATH | O_CLOEXEC | O_NOFOLLOW));
  struct stat status {};
  if (!found || Syscall(SYS_fstat, found.get(), &status) != 0) return false;
  if (S_ISCHR(status.st_mode)) {
    return Call{.op = protocol::Op::kLookupNode, .operand = status.st_rdev}.Ask() == -ENOENT;
  }
  ShortPath canonical;
  return view->Hides(PathOf(found.get(), canonical), control::ShowsNewFolder);
}

using Gid = std::array<uint8_t, 16>;

UniqueFd OpenSlot(std::string_view port, std::string_view table, unsigned index) {
  ShortPath path;
  std::ignore = snprintf(path.data(), path.size(), "%.*s%.*s%u", static_cast<int>(port.size()),
                         port.data(), static_cast<int>(table.size()), table.data(), index);
  return UniqueFd(Syscall(SYS_openat, AT_FDCWD, path.data(), O_RDONLY | O_CLOEXEC));
}

// Zeros for an empty slot.
Gid ReadGid(const UniqueFd& file) {
  std::array<char, 64> text{};
  Gid gid{};
  Syscall(SYS_read, file.get(), text.data(), text.size() - 1);
  text[strcspn(text.data(), "\n")] = '\0';
  inet_pton(AF_INET6, text.data(), gid.data());
  return gid;
}

// `port` is the path of its folder. See Op::kLookupGid.
Result AskForSlot(std::string_view port, unsigned index) {
  const size_t number = port.rfind('/') + 1;
  const size_t name_end = port.rfind("/ports/");
  const size_t name = port.rfind('/', name_end - 1) + 1;
  protocol::GidSlot slot = {protocol::GidSlot::HashOf({&port[name], name_end - name}), 0,
                            static_cast<uint16_t>(index)};
  std::from_chars(&port[number], port.end(), slot.port);
  return Call{.op = protocol::Op::kLookupGid, .operand = slot.Pack()}.Ask();
}

void ShowGid(int fd) {
  ShortPath buffer;
  const std::string_view path = PathOf(fd, buffer);
  const size_t ports = path.starts_with("/sys/") ? path.rfind("/ports/") : path.npos;
  const size_t table = ports == path.npos ? ports : path.find("/gid", ports);
  if (table == path.npos) return;
  const size_t name = path.rfind('/') + 1;
  const std::string_view port = {path.begin(), path.begin() + table};
  unsigned index = 0;
  std::from_chars(&path[name], path.end(), index);
  const Gid gid = ReadGid(OpenSlot(port, "/gids/", index));
  const bool may_be_set = SetsGid() && (gid != Gid{} || index < policy::kSetGidIndexes);
  const Result host_index = may_be_set ? AskForSlot(port, index) : -ENOENT;
  if (host_index >= 0) {
    return Replace(fd,
                   OpenSlot(port, {&path[table], name - table}, static_cast<unsigned>(host_index)));
  }
  if (gid == Gid{} || (host_index != -ENODATA && view->ShowsGid(gid))) return;

  // Hands out an empty slot's real file, so that reading it fails as the kernel makes it fail.
  UniqueFd slot;
  while ((slot = OpenSlot(port, "/gids/", ++index)) && ReadGid(slot) != Gid{}) {
  }
  const UniqueFd blank = slot ? OpenSlot(port, {&path[table], name - table}, index)
                              : UniqueFd(Syscall(SYS_memfd_create, "gid", MFD_CLOEXEC));
  Replace(fd, blank);
}

}  // namespace

void LoadView(const UniqueFd& file) {
  const Result size = Syscall(SYS_lseek, file.get(), 0L, SEEK_END);
  const Result address = Syscall(SYS_mmap, 0L, size, PROT_READ, MAP_PRIVATE, long{file.get()}, 0L);
  if (address > 0) {
    view = static_cast<const sysfs::View*>(ToPointer(static_cast<uint64_t>(address)));
  }
}

[[gnu::noinline]] bool LeadsToHidden(int folder, const char* path, size_t size) {
  if (size >= PATH_MAX) return false;
  // No larger than it need be, as this may be a signal handler's stack.
  auto* const prefix = static_cast<char*>(__builtin_alloca(size + 1));
  *std::copy_n(path, size, prefix) = '\0';
  const KeepErrno keep;
  return Judge(folder, prefix);
}

bool IsHiddenFrom(int folder, const char* path, const char* name) {
  bool in_class = false;  // a device that came later may have any name
  while (*name != '\0') {
    const char* const end = strchrnul(name, '/');
    const std::string_view text(name, static_cast<size_t>(end - name));
    if ((in_class || view->names.Matches(text)) &&
        LeadsToHidden(folder, path, static_cast<size_t>(end - path))) {
      return true;
    }
    in_class = view->lists_devices && text == sysfs::kRdmaClasses[0];
    name = end + strspn(end, "/");
  }
  return false;
}

bool IsHiddenEntry(int folder, const char* name, uint64_t inode) {
  // sysfs lists "." first, and its inode tells the folder at no cost. Past the table's end, and if
  // another file system has the same number, entries are merely judged for nothing.
  static constinit std::array<std::atomic<bool>, 1024> watched{};
  std::atomic<bool>& is_watched = watched[static_cast<size_t>(folder) % watched.size()];
  if (name[0] == '.') {
    if (name[1] == '\0') {
      is_watched.store(view->Watches(inode), std::memory_order_relaxed);
    }
    return false;
  }
  return (is_watched.load(std::memory_order_relaxed) ||
          (view->names.MayStart(name[0], name[1]) && view->names.Matches(name))) &&
         LeadsToHidden(folder, name, strlen(name));
}

void EditGidFile(int fd, const char* path) {
  const char* const slash = strrchr(path, '/');
  const char* const name = slash == nullptr ? path : slash + 1;
  if (*name == '\0' || name[strspn(name, "0123456789")] != '\0' ||
      (path[0] == '/' && strstr(path, "/gid") == nullptr)) {
    return;
  }
  const KeepErrno keep;
  ShowGid(fd);
}

}  // namespace rdmashim::shim
