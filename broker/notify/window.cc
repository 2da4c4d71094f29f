#include "broker/notify/window.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <array>
#include <filesystem>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "protocol/window.h"

namespace rdmashim::broker {
namespace {

constexpr const char* kName = "rdmashim-window";

// The window's name in /proc/PID/maps. It must be checked: a System V segment appears on the same
// device as a memfd, with an inode number that its maker can steer.
constexpr absl::string_view kShownName = "/memfd:rdmashim-window (deleted)";

// Generous for one sealed line and one tail line.
constexpr size_t kMapsBytesPerSlot = 192;

// PROCMAP_QUERY, of Linux 6.11.
struct MapQuery {
  uint64_t size = sizeof(MapQuery);
  uint64_t query_flags = 0;
  uint64_t query_addr = 0;
  uint64_t vma_start = 0, vma_end = 0, vma_flags = 0, vma_page_size = 0, vma_offset = 0, inode = 0;
  uint32_t dev_major = 0, dev_minor = 0, vma_name_size = 0, build_id_size = 0;
  uint64_t vma_name_addr = 0, build_id_addr = 0;
};
constexpr uint64_t kReadableAndShared = 0x1 | 0x8;

absl::Status NotMapped() {
  return absl::PermissionDeniedError(
      "the sealed window is not mapped in the caller; leave the lowest 2 MiB of addresses to "
      "librdmashim.so");
}

}  // namespace

absl::StatusOr<Window> Window::Create(pid_t process) {
  ASSIGN_OR_RETURN(SharedMemory memory,
                   SharedMemory::Create(kName, protocol::kSlots * protocol::kSealedBytes,
                                        SharedMemory::Writers::kBrokerAlone));
  struct stat status {};
  if (fstat(memory.fd(), &status) != 0) return absl::ErrnoToStatus(errno, "fstat");
  return Window(std::move(memory), status.st_dev, status.st_ino, process);
}

Window::Window(SharedMemory memory, dev_t device, ino_t inode, pid_t process)
    : memory_(std::move(memory)),
      device_(device),
      inode_(inode),
      process_(process),
      folder_(open(absl::StrCat("/proc/", process).c_str(), O_PATH | O_CLOEXEC)) {}

std::span<std::byte> Window::Sealed(size_t slot) const {
  return memory_.bytes().subspan(slot * protocol::kSealedBytes, protocol::kSealedBytes);
}

absl::Status Window::CheckMapped(pid_t thread, size_t slot) const {
  constexpr int kFlags = O_RDONLY | O_CLOEXEC;
  const UniqueFd maps(thread == process_ && folder_
                          ? openat(folder_.get(), "maps", kFlags)
                          : open(absl::StrCat("/proc/", thread, "/maps").c_str(), kFlags));
  if (!maps) return absl::UnavailableError("cannot open maps");

  std::array<char, 64> name{};
  MapQuery query = {.query_addr = protocol::SealedAddress(slot),
                    .vma_name_size = name.size(),
                    .vma_name_addr = reinterpret_cast<uintptr_t>(name.data())};
  if (ioctl(maps.get(), _IOWR('f', 17, MapQuery), &query) == 0) {
    const bool ours = query.vma_start == protocol::SealedAddress(slot) &&
                      query.vma_end == protocol::TailAddress(slot) &&
                      query.vma_flags == kReadableAndShared &&
                      query.vma_offset == slot * protocol::kSealedBytes &&
                      makedev(query.dev_major, query.dev_minor) == device_ &&
                      query.inode == inode_ && name.data() == kShownName;
    return ours ? absl::OkStatus() : NotMapped();
  }

  return CheckMappedIn(maps.get(), slot);
}

bool Window::IsMapsOfAThread(int maps, pid_t process) {
  std::error_code error;
  const std::filesystem::path path =
      std::filesystem::read_symlink(absl::StrCat("/proc/self/fd/", maps), error);
  const std::filesystem::path tasks = absl::StrCat("/proc/", process, "/task");
  struct stat passed {};
  struct stat real {};
  return path.filename() == "maps" && path.parent_path().parent_path() == tasks &&
         path.parent_path().filename() != absl::StrCat(process) && fstat(maps, &passed) == 0 &&
         stat(path.c_str(), &real) == 0 && passed.st_dev == real.st_dev &&
         passed.st_ino == real.st_ino;
}

// This reads the file, as PROCMAP_QUERY would answer even for a thread that has gone.
absl::Status Window::CheckMappedIn(int maps, size_t slot) const {
  // The kernel formats only as many lines as are read, and the window's come first.
  std::array<char, protocol::kSlots * kMapsBytesPerSlot> buffer;
  const size_t wanted = (slot + 1) * kMapsBytesPerSlot;
  size_t size = 0;
  while (size < wanted) {
    const ssize_t got = pread(maps, &buffer[size], wanted - size, static_cast<off_t>(size));
    if (got < 0) return absl::UnavailableError("its thread has gone");
    if (got == 0) break;
    size += static_cast<size_t>(got);
  }

  const std::string expected =
      absl::StrFormat("%08x-%08x r--s %08x %02x:%02x %u ", protocol::SealedAddress(slot),
                      protocol::TailAddress(slot), slot * protocol::kSealedBytes, major(device_),
                      minor(device_), inode_);
  // A file's name cannot fake a line, as the kernel escapes any newline in it.
  for (absl::string_view line : absl::StrSplit(absl::string_view(buffer.data(), size), '\n')) {
    if (absl::ConsumePrefix(&line, expected) &&
        absl::StripLeadingAsciiWhitespace(line) == kShownName) {
      return absl::OkStatus();
    }
  }
  return NotMapped();
}

}  // namespace rdmashim::broker
