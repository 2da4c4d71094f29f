#include "libshim/gpu_strict.h"

#include <fcntl.h>

#include <bit>
#include <cstring>

#include "dmabuf/abi.h"
#include "libshim/user_memory.h"
#include "nvidia/escapes.h"
#include "nvidia/strict_table.h"
#include "protocol/gpu_helper.h"

namespace rdmashim::shim {
namespace {

using nvidia::Escape;
using nvidia::Subcommand;
using protocol::Op;

// An argument and all that it points to, laid out in the mailbox as the helper will have it.
class Copy {
 public:
  Copy(protocol::Slot& mailbox, void* argument, size_t size) : mailbox_(mailbox) {
    Append(argument, size);
  }

  template <typename T>
  [[nodiscard]] T At(size_t offset) const {
    return verbs::Load<T>(mailbox_.request, offset);
  }
  template <typename T>
  void Set(size_t offset, T value) {
    verbs::Store(std::span(mailbox_.request).subspan(offset), value);
  }

  // Appends what the pointer at `offset` points to. Returns its offset, or 0 if there is nothing.
  size_t Follow(size_t offset, uint64_t size) {
    void* const source = ToPointer(At<uint64_t>(offset));
    if (source == nullptr || size == 0) return 0;
    if (size > mailbox_.request.size() - used_) {
      mailbox_.request_bytes = UINT32_MAX;  // the broker says why not
      too_large_ = true;
      return 0;
    }
    // The driver then reports a bad pointer in its own way.
    constexpr uint64_t kUnmapped = 8;
    const size_t place = IsUsable(source, size, Use::kRead) ? Append(source, size) : 0;
    Set<uint64_t>(offset, place == 0 ? kUnmapped : protocol::kGpuCopyAddress + place);
    return place;
  }

  // Only the bytes that the driver has changed, so the program's own pointers and fds stay, and so
  // does whatever lies after parameters of an unknown size.
  [[nodiscard]] bool WriteBack() const {
    for (const Piece& piece : std::span(pieces_).first(count_)) {
      const std::byte* const before = &mailbox_.request[piece.place];
      const std::byte* const after = &mailbox_.response[piece.place];
      if (std::memcmp(before, after, piece.size) == 0) continue;
      size_t end = piece.size;
      while (end > 0 && before[end - 1] == after[end - 1]) --end;
      if (!IsUsable(piece.source, end, Use::kWrite)) return false;
      for (size_t i = 0; i < end; ++i) {
        if (before[i] != after[i]) piece.source[i] = after[i];
      }
    }
    return true;
  }

 private:
  struct Piece {
    std::byte* source;
    size_t place;
    size_t size;
  };

  size_t Append(void* source, size_t size) {
    const size_t place = used_;
    pieces_[count_++] = {static_cast<std::byte*>(source), place, size};
    // It may read past the program's object, for which a sanitizer's memcpy would stop the program.
    using Word [[gnu::aligned(1), gnu::may_alias]] = uint64_t;
    const auto* const bytes = static_cast<const volatile std::byte*>(source);
    size_t i = 0;
    for (; i + sizeof(Word) <= size; i += sizeof(Word))
      Set<uint64_t>(place + i, *reinterpret_cast<const volatile Word*>(&bytes[i]));
    for (; i < size; ++i) mailbox_.request[place + i] = bytes[i];
    used_ += (size + 7) / 8 * 8;
    if (!too_large_) mailbox_.request_bytes = static_cast<uint32_t>(used_);
    return place;
  }

  protocol::Slot& mailbox_;
  std::array<Piece, 5> pieces_{};  // the argument, its parameters and three lists at most
  size_t count_ = 0;
  size_t used_ = 0;
  bool too_large_ = false;
};

// Returns the fd that the parameters name, or -1.
int FollowControl(Copy& copy) {
  const auto control = copy.At<nvidia::Control>(0);
  const size_t start = copy.Follow(offsetof(nvidia::Control, params), control.paramsSize);
  if (start == 0 || (control.flags & nvidia::kSerialized) != 0) return -1;
  for (const nvidia::ListField& list : nvidia::kListFields) {
    if (list.control != control.cmd || list.offset + sizeof(uint64_t) > control.paramsSize)
      continue;
    // A greater count cannot fit, and this one cannot overflow.
    const uint64_t count =
        std::min<uint64_t>(copy.At<uint32_t>(start + list.count_offset), protocol::kRequestBytes);
    copy.Follow(start + list.offset, count * (list.square ? count : 1) * list.entry_bytes);
  }
  const auto* field = std::ranges::find(nvidia::kFdFields, control.cmd, &nvidia::FdField::control);
  if (field == nvidia::kFdFields.end() || field->offset + sizeof(int) > control.paramsSize)
    return -1;
  const auto fd = copy.At<int>(start + field->offset);
  if (fd >= 0) copy.Set(start + field->offset, protocol::kGpuCopyParameterFd);
  return Syscall(SYS_fcntl, fd, F_GETFD) < 0 ? -1 : fd;
}

void FollowAllocation(Copy& copy, const Escape& escape) {
  const auto address = copy.At<uint64_t>(offsetof(nvidia::Allocation, pAllocParms));
  const auto page = static_cast<size_t>(getpagesize());
  copy.Follow(offsetof(nvidia::Allocation, pAllocParms),
              IsUsable(ToPointer(address), nvidia::kMostClassParameterBytes, Use::kRead)
                  ? nvidia::kMostClassParameterBytes
                  : page - address % page);
  if (escape.size == sizeof(nvidia::Allocation))
    copy.Follow(offsetof(nvidia::Allocation, pRightsRequested), sizeof(uint32_t));
}

Result RunInHelper(Process& process, Slot& slot, int fd, const Escape& escape, void* argument) {
  Copy copy(slot.mailbox(), argument, escape.size);
  const int parameter_fd = escape.subcommand == Subcommand::kControl ? FollowControl(copy) : -1;
  if (escape.number == nvidia::kAllocEscape) FollowAllocation(copy, escape);
  const auto operand = std::bit_cast<uint64_t>(protocol::GpuCopy{escape.request(), parameter_fd});
  Result result =
      process.passes_gpu_fds ? -protocol::kUnknownFile : slot.Send(Op::kGpuCopy, fd, operand);
  if (result == -protocol::kUnknownFile) {
    process.passes_gpu_fds = true;
    result = slot.PassFds({fd, parameter_fd});
    if (result == 0) result = slot.Send(Op::kGpuCopy, fd, operand);
  }
  return result == 0 && !copy.WriteBack() ? -EFAULT : result;
}

// An allocation's argument, of which the driver can write nothing back. So its handle is chosen
// beforehand, and the driver is asked afterwards whether it has that object.
class SealedAllocation {
 public:
  SealedAllocation(const Escape& escape, const nvidia::InCaller& row, void* argument)
      : escape_(escape),
        is_heap_(row.subcommand == Subcommand::kHeapFunction),
        is_client_(!is_heap_ && std::ranges::count(nvidia::kClientClasses, row.number) != 0) {
    std::memcpy(words_.data(), argument, escape.size);
    given_ = is_client_ ? words_[0] : handle();
    if (is_heap_ && (words_[nvidia::kHeapFlagsOffset / 4] & nvidia::kHeapHandleProvided) == 0)
      given_ = 0;
  }

  [[nodiscard]] bool has_handle() const { return given_ != 0; }
  [[nodiscard]] uint32_t client() const { return words_[0]; }
  uint32_t& handle() {
    return words_[(is_heap_ ? nvidia::kHeapHandleOffset
                            : offsetof(nvidia::Allocation, hObjectNew)) /
                  4];
  }
  uint32_t& status() { return words_[escape_.status_offset / 4]; }
  [[nodiscard]] verbs::Bytes bytes() const { return verbs::BytesOf(words_).first(escape_.size); }

  void ChooseHandle() {
    uint32_t random = 0;
    Syscall(SYS_getrandom, &random, sizeof random, 0);
    // The driver numbers clients from the bottom of their range, and no other object may be in it.
    handle() = has_handle() ? given_ : (is_client_ ? 0xc1d80000 : 0x5f000000) | (random & 0x7ffff);
    if (is_client_) words_[0] = handle();
    if (is_heap_) words_[nvidia::kHeapFlagsOffset / 4] |= nvidia::kHeapHandleProvided;
  }

  void WriteBack(void* argument) {
    auto* const words = static_cast<uint32_t*>(argument);
    if (status() == 0) words[&handle() - words_.data()] = handle();
    words[escape_.status_offset / 4] = status();
  }

 private:
  const Escape& escape_;
  const bool is_heap_;
  const bool is_client_;
  uint32_t given_;
  std::array<uint32_t, 46> words_{};  // as long as RM_VID_HEAP_CONTROL's
};

// Makes a control that is known to succeed. The driver writes its answer to the program's
// parameters.
Result RunSealedControl(Process& process, Slot& slot, int fd, void* argument) {
  if (const Result result = process.MapWindow(); result < 0) return result;
  std::memcpy(slot.mailbox().request.data(), argument, sizeof(nvidia::Control));
  slot.mailbox().request_bytes = sizeof(nvidia::Control);
  const Result result = slot.SendGpuSealed(fd, nvidia::kControlRequest);
  if (result != -EFAULT) return result;
  static_cast<nvidia::Control*>(argument)->status = 0;
  return 0;
}

Result RunSealed(Process& process, Slot& slot, int fd, const Escape& escape,
                 const nvidia::InCaller& row, void* argument) {
  if (const Result result = process.MapWindow(); result < 0) return result;
  SealedAllocation call(escape, row, argument);
  Result asked = 0;
  const auto exists = [&] {
    return dmabuf::HasObject(call.client(), call.handle(), [&](nvidia::Control& question) {
      return asked = RunInHelper(process, slot, fd, *nvidia::FindEscape(nvidia::kControlRequest),
                                 &question);
    });
  };
  // A chosen handle may be in use, and another process's client cannot be seen beforehand.
  for (int attempts = call.has_handle() ? 1 : 3; attempts > 0; --attempts) {
    call.ChooseHandle();
    if (exists()) {
      call.status() = nvidia::kDuplicateHandle;
      continue;
    }
    if (asked == -EIO) return asked;  // without a helper, nothing could tell that it had been made
    std::ranges::copy(call.bytes(), slot.mailbox().request.begin());
    slot.mailbox().request_bytes = escape.size;
    const Result result = slot.SendGpuSealed(fd, nvidia::EscapeRequest(escape.number, escape.size));
    if (result != -EFAULT) return result;  // that is the driver's failure to write back
    call.status() = exists() ? 0 : row.failure;
    if (call.status() == 0) break;
  }
  call.WriteBack(argument);
  return 0;
}

}  // namespace

Result StrictGpuIoctl(Process& process, Slot& slot, int fd, const Escape& escape, void* argument) {
  if (!IsUsable(argument, escape.size, Use::kWrite)) return -EFAULT;
  const nvidia::InCaller* const row = nvidia::FindInCaller(
      escape.subcommand, verbs::Load<uint32_t>({static_cast<std::byte*>(argument), escape.size},
                                               escape.subcommand_offset));
  if (row != nullptr) return RunSealed(process, slot, fd, escape, *row, argument);
  const Result result = RunInHelper(process, slot, fd, escape, argument);
  if (result != -protocol::kAsksForSealed) return result;
  return escape.subcommand == Subcommand::kControl
             ? RunSealedControl(process, slot, fd, argument)
             : RunSealed(process, slot, fd, escape, nvidia::kExtraClass, argument);
}

}  // namespace rdmashim::shim
