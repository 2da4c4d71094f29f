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
    const verbs::Bytes place = *request.Read(param->When(0));
    std::fill_n(decoded.bytes.begin() + (place.data() - decoded.bytes.data()), place.size(),
                std::byte{0});
  }
}

}  // namespace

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
