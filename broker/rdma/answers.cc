#include "broker/rdma/answers.h"

#include <algorithm>
#include <cstring>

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

// An entry begins with its GID.
bool IsShown(const NeedsContext& context, verbs::Bytes entry) {
  const auto gid = verbs::Load<verbs::Gid>(entry);
  return context.layers.enforced().Allows({.key = policy::Key::kSources, .address = gid}) &&
         !(context.has_own_sources && context.peers->IsForeign(gid));
}

void DropHiddenGids(const NeedsContext& context, const verbs::Request& request,
                    std::span<std::byte> outputs) {
  const std::span<std::byte> table =
      verbs::OutputOf(request, outputs, UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES);
  const std::span<std::byte> count =
      verbs::OutputOf(request, outputs, UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES);
  const verbs::Attribute* size = request.FindAttribute(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE);
  const uint64_t stride = size == nullptr ? 0 : verbs::Load<uint64_t>(size->bytes());
  const uint64_t entries =
      stride == 0 ? 0 : std::min(verbs::Load<uint64_t>(count), table.size() / stride);
  uint64_t kept = 0;
  for (uint64_t i = 0; i < entries; ++i) {
    const std::span<std::byte> entry = table.subspan(i * stride, stride);
    if (IsShown(context, entry)) std::memmove(&table[kept++ * stride], entry.data(), stride);
  }
  std::ranges::fill(table.subspan(kept * stride), std::byte{0});
  verbs::Store(count, kept);
}

}  // namespace

Result EditAnswer(const NeedsContext& context, const verbs::Request& request,
                  std::span<std::byte> outputs) {
  if (request.Is(verbs::LegacyKey(IB_USER_VERBS_CMD_QUERY_DEVICE)) ||
      request.Is(verbs::ExtendedKey(IB_USER_VERBS_EX_CMD_QUERY_DEVICE))) {
    LowerMaxima(context.layers.enforced(), verbs::OutputOf(request, outputs, UVERBS_ATTR_CORE_OUT));
  }
  if (request.Is(verbs::MethodKey(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE))) {
    DropHiddenGids(context, request, outputs);
  }
  if (request.Is(verbs::MethodKey(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY)) &&
      !IsShown(context,
               verbs::OutputOf(request, outputs, UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY))) {
    return -ENODATA;  // an empty slot
  }
  if (request.Is(verbs::vendor::kDevxOther) &&
      verbs::Inbox::Of(request)->opcode == verbs::kQueryRoceAddress) {
    const std::span<std::byte> address =
        verbs::RoceAddressIn(verbs::OutputOf(request, outputs, verbs::vendor::V(1)));
    if (!IsShown(context, address)) std::ranges::fill(address, std::byte{0});
  }
  return 0;
}

}  // namespace rdmashim::broker
