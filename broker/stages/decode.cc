#include "broker/stages/decode.h"

#include <atomic>

#include "nvidia/escapes.h"
#include "nvidia/table.h"

namespace rdmashim::broker {
namespace {

// mlx5's rereg_mr may pin this range even where the mask leaves it out, and it is then not judged.
void ClearUnusedRange(DecodedRequest& decoded) {
  const verbs::Request& request = decoded.request;
  for (const verbs::Role role : {verbs::Role::kStart, verbs::Role::kLength}) {
    const verbs::Param* param = request.FindParam(role);
    if (param == nullptr || param->when == 0 || request.Read(*param)) continue;
    std::ranges::fill(decoded.Editable(*request.Read(param->When(0))), std::byte{0});
  }
}

}  // namespace

std::span<std::byte> DecodedRequest::Editable(verbs::Bytes part) {
  const size_t offset =
      reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(bytes.data());
  return offset < bytes.size() ? std::span(bytes).subspan(offset, part.size())
                               : std::span<std::byte>();
}

void DecodedRequest::Lengthen(uint16_t id, size_t size) {
  const verbs::Attribute* const found = request.FindAttribute(id);
  if (found == nullptr || found->payload.empty() || found->payload.size() >= size) return;
  const size_t had = found->payload.size();
  const auto begin = static_cast<size_t>(found->payload.data() - bytes.data());
  verbs::Store(
      std::span(bytes).subspan(sizeof(verbs::IoctlHeader) + found->index * sizeof(ib_uverbs_attr) +
                               offsetof(ib_uverbs_attr, len)),
      static_cast<uint16_t>(size));
  // Each payload is followed by padding, which has whatever the program has left there.
  bytes.resize(std::max(bytes.size(), begin + verbs::AlignPayload(had)));
  const auto end = bytes.begin() + static_cast<ssize_t>(begin + had);
  bytes.insert(bytes.erase(end, end + static_cast<ssize_t>(verbs::AlignPayload(had) - had)),
               verbs::AlignPayload(size) - had, std::byte{0});
  // A longer request would not fit the sealed window, and now fails to decode.
  bytes.resize(std::min(bytes.size(), protocol::kRequestBytes));
  request = {};
  error = verbs::DecodeObservedVerbs(bytes, request);
}

DecodedRequest Decode(protocol::Slot& slot, Decoder decoder) {
  const size_t size =
      std::min<size_t>(std::atomic_ref(slot.request_bytes).load(), slot.request.size());
  DecodedRequest decoded;
  decoded.bytes.assign(slot.request.begin(), slot.request.begin() + size);
  decoded.error = decoder(decoded.bytes, decoded.request);
  if (!decoded.error) ClearUnusedRange(decoded);
  return decoded;
}

GpuIoctl DecodeGpuIoctl(uint32_t request, unsigned driver) {
  if (const nvidia::Escape* escape = nvidia::FindEscape(request)) return {request, escape};
  if (const nvidia::Escape* other = nvidia::FindEscapeOfOtherSize(request)) {
    return {.request = request, .other_size = other};
  }
  return {.request = request, .row = nvidia::FindUvmRequest(request, driver)};
}

GpuIoctl WithSubcommand(GpuIoctl ioctl, uint32_t subcommand, unsigned driver) {
  ioctl.subcommand = subcommand;
  ioctl.row = nvidia::FindSubcommand(ioctl.escape->subcommand, subcommand, driver);
  return ioctl;
}

DecodedGpuCopy DecodeGpuCopy(protocol::Slot& slot, uint32_t request, unsigned driver) {
  const size_t size = std::atomic_ref(slot.request_bytes).load();
  DecodedGpuCopy decoded = {.ioctl = DecodeGpuIoctl(request, driver),
                            .too_large = size > slot.request.size()};
  decoded.bytes.assign(slot.request.begin(),
                       slot.request.begin() + std::min(size, slot.request.size()));
  if (decoded.ioctl.HasSubcommand() && size >= decoded.ioctl.escape->size) {
    decoded.ioctl = WithSubcommand(
        decoded.ioctl,
        verbs::Load<uint32_t>(decoded.bytes, decoded.ioctl.escape->subcommand_offset), driver);
  }
  return decoded;
}

}  // namespace rdmashim::broker
