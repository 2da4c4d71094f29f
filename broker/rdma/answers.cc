#include "broker/rdma/answers.h"

#include <algorithm>

#include "broker/rdma/shown_gids.h"
#include "verbs/firmware.h"
#include "verbs/layout.h"
#include "verbs/vendor_ids.h"

namespace rdmashim::broker {
namespace {

using verbs::Resource;
using DeviceAnswer = ib_uverbs_query_device_resp;

constexpr auto kMaxima = std::to_array<std::pair<Resource, uint32_t DeviceAnswer::*>>({
    {Resource::kPd, &DeviceAnswer::max_pd},
    {Resource::kMr, &DeviceAnswer::max_mr},
    {Resource::kCq, &DeviceAnswer::max_cq},
    {Resource::kQp, &DeviceAnswer::max_qp},
    {Resource::kSrq, &DeviceAnswer::max_srq},
    {Resource::kAh, &DeviceAnswer::max_ah},
});

// Libraries size themselves by these. The extended answer begins with the plain one.
void LowerMaxima(const policy::Policy& policy, std::span<std::byte> output) {
  const auto limit = [&](Resource resource) { return policy.Limit(resource).value_or(UINT64_MAX); };
  auto answer = verbs::Load<DeviceAnswer>(output);
  for (const auto& [resource, maximum] : kMaxima) {
    answer.*maximum = static_cast<uint32_t>(std::min<uint64_t>(answer.*maximum, limit(resource)));
  }
  answer.max_mr_size = std::min<uint64_t>(answer.max_mr_size, limit(Resource::kPinnedBytes));
  verbs::Store(output, answer);
}

}  // namespace

void ShowGidIndexes(const NeedsContext& context, const VerbsFile& file,
                    std::optional<uint8_t> asked, std::span<std::byte> output) {
  auto answer = verbs::Load<ib_uverbs_query_qp_resp>(output);
  const auto show = [&](ib_uverbs_qp_dest& dest, const std::optional<uint8_t>& given) {
    if (dest.is_global == 0) return;
    const auto table = GidTableFor(context, context.layers.enforced(), file, dest.port_num);
    if (table && given && table->Shows(*given)) {
      dest.sgid_index = *given;
    } else if (table && table->chosen.ok() && dest.sgid_index == table->chosen->index) {
      dest.sgid_index = table->ShownIndex();
    }
  };
  show(answer.dest, asked);
  show(answer.alt_dest, std::nullopt);
  verbs::Store(output, answer);
}

void EditAnswer(const NeedsContext& context, const verbs::Request& request,
                std::span<std::byte> outputs, bool hides_gid) {
  if (request.Is(verbs::LegacyKey(IB_USER_VERBS_CMD_QUERY_DEVICE)) ||
      request.Is(verbs::ExtendedKey(IB_USER_VERBS_EX_CMD_QUERY_DEVICE))) {
    LowerMaxima(context.layers.enforced(), verbs::OutputOf(request, outputs, UVERBS_ATTR_CORE_OUT));
  }
  if (request.Is(verbs::vendor::kDevxOther) &&
      verbs::Inbox::Of(request)->opcode == verbs::kQueryRoceAddress) {
    const std::span<std::byte> address =
        verbs::RoceAddressIn(verbs::OutputOf(request, outputs, verbs::vendor::V(1)));
    if (hides_gid || !MayUseGid(context, verbs::Load<verbs::Gid>(address)))
      std::ranges::fill(address, std::byte{0});
  }
}

}  // namespace rdmashim::broker
