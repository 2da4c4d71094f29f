// The first stage: from the program's bytes to a typed request.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "nvidia/rows.h"
#include "protocol/mailbox.h"
#include "verbs/request.h"

namespace rdmashim::broker {

// A uverbs or rdma_cm request, in the broker's private memory.
struct DecodedRequest {
  DecodedRequest() = default;
  // No copies, as `request` points into `bytes`.
  DecodedRequest(DecodedRequest&&) = default;

  // Some of `request`'s bytes, to be edited before they are judged. Empty if they are inline.
  [[nodiscard]] std::span<std::byte> Editable(verbs::Bytes part);
  // Pads an input of a uverbs request with zeros, unless it is inline. It decodes the request anew.
  void Lengthen(uint16_t attribute, size_t size);

  std::vector<std::byte> bytes;
  verbs::Request request;  // only if there is no error
  verbs::DecodeError error;
};

using Decoder = verbs::DecodeError (*)(verbs::Bytes, verbs::Request&);

// This is the one read of the slot's request. Later stages see only the copy, so a thread that
// rewrites the mailbox cannot change what was judged.
DecodedRequest Decode(protocol::Slot& slot, Decoder decoder);

// A trapped NVIDIA ioctl.
struct GpuIoctl {
  // Whether a word of its argument says what it does: a class, a control or a heap function.
  [[nodiscard]] bool HasSubcommand() const {
    return escape != nullptr && escape->subcommand != nvidia::Subcommand::kNone &&
           escape->subcommand != nvidia::Subcommand::kExport;
  }

  [[nodiscard]] bool Is(nvidia::Subcommand kind, std::span<const uint32_t> numbers) const {
    return subcommand && escape->subcommand == kind &&
           std::ranges::count(numbers, *subcommand) != 0;
  }

  uint32_t request;
  const nvidia::Escape* escape = nullptr;      // its row, if it is an escape that the tables have
  const nvidia::Escape* other_size = nullptr;  // or else a row that differs only in size
  std::optional<uint32_t> subcommand{};        // once it has been read
  const nvidia::Row* row = nullptr;            // of the subcommand, or of a UVM request
};

// `driver` is the branch whose rows apply.
GpuIoctl DecodeGpuIoctl(uint32_t request, unsigned driver);
GpuIoctl WithSubcommand(GpuIoctl ioctl, uint32_t subcommand, unsigned driver);

// An escape's argument and what it points to, in the broker's private memory.
struct DecodedGpuCopy {
  GpuIoctl ioctl;  // it has no subcommand unless `bytes` has the whole argument of such an escape
  std::vector<std::byte> bytes{};
  bool too_large = false;
};

// Like Decode, this is the one read of the slot's request.
DecodedGpuCopy DecodeGpuCopy(protocol::Slot& slot, uint32_t request, unsigned driver);

}  // namespace rdmashim::broker
