#include "dmabuf/export.h"

#include <sys/ioctl.h>

#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "dmabuf/abi.h"

namespace rdmashim::dmabuf {
namespace {

bool IsClientOn(const UniqueFd& control, uint32_t client) {
  return NodeNumber(control.get()) == makedev(nvidia::kNvidiaMajor, nvidia::kControlMinor) &&
         HasObject(client, client, [&](nvidia::Control& question) {
           return ioctl(control.get(), nvidia::kControlRequest, &question);
         });
}

Exported ForeignClient() {
  return {.status = nvidia::kInvalidClient,
          .refusal =
              "the client is not on an nvidiactl file of this process; export only the "
              "program's own memory"};
}

// Replaces the fd at the start of the argument, and returns the one that was there.
int32_t SwapFd(std::span<std::byte> argument, int32_t fd) {
  int32_t old = 0;
  std::memcpy(&old, argument.data(), sizeof old);
  std::memcpy(argument.data(), &fd, sizeof fd);
  return old;
}

}  // namespace

Exported Export(const nvidia::Escape& escape, const ExportFiles& files,
                std::span<std::byte> argument) {
  ExportHead head{};
  std::memcpy(&head, argument.data(), sizeof head);
  if (head.totalObjects > kMostExportedObjects) {
    return {.status = nvidia::kInvalidArgument,
            .refusal = absl::StrCat("a dma-buf may have ", kMostExportedObjects,
                                    " objects at most; export the range in pieces")};
  }
  // The driver would export any client's memory for anyone.
  if (!IsClientOn(files.control, head.hClient)) return ForeignClient();
  if (head.fd >= 0 && !files.dmabuf) return {nvidia::kOperatingSystemError};

  // The program's fd number would name one of the broker's files.
  SwapFd(argument, head.fd >= 0 ? files.dmabuf.get() : head.fd);
  if (ioctl(files.gpu.get(), nvidia::EscapeRequest(escape.number, escape.size), argument.data()) !=
      0) {
    return {-errno};
  }
  const int32_t returned = SwapFd(argument, head.fd);
  uint32_t status = 0;
  std::memcpy(&status, &argument[escape.status_offset], sizeof status);
  UniqueFd made(status == 0 && head.fd == -1 ? returned : -1);
  // The client may have been freed since the first check, and its handle have gone to someone else.
  if (made && !IsClientOn(files.control, head.hClient)) return ForeignClient();
  return {status, std::move(made)};
}

}  // namespace rdmashim::dmabuf
