#include "tests/guest/raw_client.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "tests/guest/requests.h"
#include "verbs/layout.h"

namespace rdmashim::test {

using protocol::Op;

int RawClient::Attach() {
  const uint64_t selector = protocol::Selector{.op = Op::kAttach}.Pack();
  return static_cast<int>(syscall(SYS_ioctl, -1, protocol::kCallRequest, 0L, selector, 0L, 0L));
}

RawClient::RawClient(int session_mailbox) : mailbox_fd(session_mailbox) {
  mailbox = static_cast<protocol::Mailbox*>(
      mmap(nullptr, sizeof *mailbox, PROT_READ | PROT_WRITE, MAP_SHARED, mailbox_fd, 0));
  session = mailbox->session;
  window_fd = static_cast<int>(Call(Op::kWindow, -1));
}

void RawClient::MapSlot(size_t index) const {
  EXPECT_NE(mmap(At(protocol::SealedAddress(index)), protocol::kSealedBytes, PROT_READ,
                 MAP_SHARED | MAP_FIXED_NOREPLACE, window_fd,
                 static_cast<off_t>(index * protocol::kSealedBytes)),
            MAP_FAILED);
  EXPECT_NE(mmap(At(protocol::TailAddress(index)), protocol::kGranule, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0),
            MAP_FAILED);
}

long RawClient::Call(Op op, int fd, uint64_t operand) {
  const uint64_t request = op == Op::kSealed ? RDMA_VERBS_IOCTL : protocol::kCallRequest;
  const long result =
      syscall(SYS_ioctl, long{fd}, request, operand,
              protocol::Selector{.op = op, .slot = slot}.Pack(), session, ++sequence);
  return result < 0 ? -errno : result;
}

int RawClient::Open(const char* path) {
  struct stat node {};
  syscall(SYS_newfstatat, AT_FDCWD, path, &node, 0);
  return static_cast<int>(Call(Op::kOpenNode, O_RDWR, node.st_rdev));
}

int RawClient::OpenContext(const char* path) {
  const int fd = Open(path);
  EXPECT_EQ(Sealed(fd, GetContext().ioctl), 0);
  return fd;
}

ib_uverbs_attr* RawClient::tail() const {
  return static_cast<ib_uverbs_attr*>(At(protocol::TailAddress(slot)));
}

uintptr_t RawClient::Stage(const verbs::Builder& ioctl) const {
  std::memcpy(mail().request.data(), &ioctl, ioctl.header.length);
  verbs::Request request;
  EXPECT_FALSE(verbs::DecodeVerbs(mail().request, request));
  for (const verbs::Attribute& attribute : request.attributes) {
    if (attribute.payload.empty()) continue;
    std::memcpy(const_cast<std::byte*>(attribute.payload.data()), At(attribute.wire.data),
                attribute.payload.size());
  }
  mail().request_bytes = static_cast<uint32_t>(request.size);
  return protocol::TailAddress(slot) - verbs::HeaderToBoundary(request);
}

long RawClient::Sealed(int fd, const verbs::Builder& ioctl) {
  const uintptr_t address = Stage(ioctl);
  verbs::Request request;
  verbs::DecodeVerbs(mail().request, request);
  verbs::WriteTail(request, reinterpret_cast<std::byte*>(tail()));
  return Call(Op::kSealed, fd, address);
}

long RawClient::InBroker(int fd, const verbs::Builder& ioctl) {
  std::ignore = Stage(ioctl);
  return Call(Op::kVerbs, fd);
}

}  // namespace rdmashim::test
