#include "broker/rdma/uverbs/uverbs.h"

#include <sys/ioctl.h>

#include <algorithm>
#include <cstring>

#include "absl/container/fixed_array.h"
#include "base/cgroups.h"
#include "verbs/builder.h"
#include "verbs/layout.h"
#include "verbs/table.h"
#include "verbs/vendor_ids.h"

namespace rdmashim::broker {
namespace {

using verbs::Builder;

Result Send(int fd, void* request) {
  return ioctl(fd, RDMA_VERBS_IOCTL, request) == 0 ? 0 : -errno;
}

// The written form costs the kernel least.
template <typename Command>
Result WriteCommand(int fd, uint32_t number, const Command& command, uint16_t response_size = 0) {
  std::array<std::byte, sizeof(ib_uverbs_cmd_hdr) + sizeof command> bytes;
  const ib_uverbs_cmd_hdr header = {number, sizeof bytes / 4,
                                    static_cast<uint16_t>(response_size / 4)};
  std::memcpy(bytes.data(), &header, sizeof header);
  std::memcpy(&bytes[sizeof header], &command, sizeof command);
  return write(fd, bytes.data(), bytes.size()) < 0 ? -errno : 0;
}

template <typename Outbox>
Result SendInbox(int fd, verbs::Key method, uint32_t handle, verbs::Bytes inbox, Outbox& outbox) {
  using verbs::vendor::V;
  return Send(fd, &Builder(method.driver, static_cast<uint16_t>(method.id >> 16),
                           static_cast<uint16_t>(method.id))
                       .Handle(V(0), handle)
                       .In(V(1), inbox)
                       .Out(V(2), outbox));
}

}  // namespace

const verbs::Vendor* Uverbs::FindVendor(int fd) {
  for (const verbs::Vendor& vendor : verbs::AllVendors()) {
    // The kernel checks the driver id (EINVAL) before it looks for the method.
    Builder nothing(vendor.driver, verbs::kVendor - 1, verbs::kVendor - 1);
    if (Send(fd, &nothing) == -EPROTONOSUPPORT) return &vendor;
  }
  return nullptr;
}

Result Uverbs::Run(const verbs::Request& request, std::span<std::byte> outputs, uint32_t& written,
                   int cgroup) const {
  // Lay the request out as in the window, but in the broker's private memory.
  const size_t head_bytes = verbs::HeadBytes(request);
  const size_t bytes = head_bytes + request.attributes.size() * sizeof(ib_uverbs_attr);
  absl::FixedArray<uint64_t, 128> words(bytes / sizeof(uint64_t) + 1);
  const std::span<std::byte> buffer = std::as_writable_bytes(std::span(words));
  std::ranges::fill(buffer, std::byte{0});
  std::byte* const boundary = buffer.data() + head_bytes;
  verbs::WriteHead(request, buffer.first(head_bytes), reinterpret_cast<uintptr_t>(boundary));

  std::byte* const header = boundary - verbs::HeaderToBoundary(request);
  ib_uverbs_attr* const tail =
      reinterpret_cast<ib_uverbs_ioctl_hdr*>(header)->attrs + request.attributes.inputs();
  size_t count = 0;
  for (const verbs::Attribute& attribute : request.attributes) {
    if (!verbs::IsLaidOut(attribute)) continue;
    ib_uverbs_attr& attr = tail[count++] = attribute.wire;
    attr.flags &= UVERBS_ATTR_F_MANDATORY;
    const std::byte* const place = verbs::OutputOf(request, outputs, attr.attr_id).data();
    attr.data = attribute.kind == verbs::Kind::kOut ? reinterpret_cast<uintptr_t>(place) : 0;
  }

  const auto send = [&] { return Send(fd, header); };
  const Result result = cgroup < 0 ? send() : RunInCgroup(cgroup, send);
  written = 0;
  for (size_t i = 0; i < count; ++i) {
    if ((tail[i].flags & UVERBS_ATTR_F_VALID_OUTPUT) != 0)
      written |= 1U << request.FindAttribute(tail[i].attr_id)->place;
  }
  for (const verbs::Attribute& attribute : request.attributes) {
    if (attribute.kind != verbs::Kind::kNewHandle) continue;
    const uint16_t id = attribute.wire.attr_id;
    verbs::Store(verbs::OutputOf(request, outputs, id),
                 std::ranges::find(tail, tail + count, id, &ib_uverbs_attr::attr_id)->data);
  }
  return result;
}

Result Uverbs::QueryGid(unsigned port, unsigned index, ib_uverbs_gid_entry& entry) const {
  const uint32_t no_flags = 0;
  return Send(fd, &Builder(driver, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY)
                       .Constant(UVERBS_ATTR_QUERY_GID_ENTRY_PORT, port)
                       .Constant(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX, index)
                       .In(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS, verbs::BytesOf(no_flags))
                       .Out(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, entry));
}

std::optional<std::vector<ib_uverbs_gid_entry>> Uverbs::QueryGids() const {
  const uint32_t no_flags = 0;
  // The kernel allocates and clears as many entries as there is room for.
  for (const size_t room : {size_t{64}, UINT16_MAX / sizeof(ib_uverbs_gid_entry)}) {
    std::vector<ib_uverbs_gid_entry> entries(room);
    uint64_t count = 0;
    const Result result =
        Send(fd, &Builder(driver, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE)
                      .Constant(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE, sizeof entries[0])
                      .In(UVERBS_ATTR_QUERY_GID_TABLE_FLAGS, verbs::BytesOf(no_flags))
                      .Add(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, room * sizeof entries[0],
                           reinterpret_cast<uintptr_t>(entries.data()))
                      .Out(UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, count));
    if (result != 0) continue;
    entries.resize(count);
    return entries;
  }
  return std::nullopt;
}

UniqueFd Uverbs::NewAsyncEventFile() const {
  Builder request(driver, UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC);
  const Result result = Send(fd, &request.Handle(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, 0));
  return UniqueFd(result < 0 ? result : static_cast<Result>(request.attrs[0].data));
}

protocol::ContextFacts Uverbs::DescribeContext() const {
  protocol::ContextFacts facts{};
  // This query takes a context, and no firmware command.
  ib_uverbs_gid_entry entry{};
  const Result queried = QueryGid(1, 0, entry);
  if (queried != 0 && queried != -ENODATA) return facts;
  // GET_CONTEXT writes its outputs before it finds that the file has a context already, and fails.
  std::ignore = Send(fd, &Builder(driver, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT)
                              .Out(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, facts.vectors)
                              .Out(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, facts.core_support));
  return facts;
}

Result Uverbs::Ring(uint32_t qp_handle) const {
  ib_uverbs_post_send_resp response{};
  ib_uverbs_post_send command{};
  command.response = reinterpret_cast<uintptr_t>(&response);
  command.qp_handle = qp_handle;
  command.wqe_size = sizeof(ib_uverbs_send_wr);
  return WriteCommand(fd, IB_USER_VERBS_CMD_POST_SEND, command, sizeof response);
}

std::optional<std::vector<uint32_t>> Uverbs::List(uint16_t object) const {
  // All that an attribute can hold. The total stops there too.
  std::array<uint32_t, UINT16_MAX / sizeof(uint32_t)> handles;
  uint32_t total = 0;
  const Result result = Send(fd, &Builder(driver, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INFO_HANDLES)
                                      .Constant(UVERBS_ATTR_INFO_OBJECT_ID, object)
                                      .Out(UVERBS_ATTR_INFO_TOTAL_HANDLES, total)
                                      .Out(UVERBS_ATTR_INFO_HANDLES_LIST, handles));
  if (result == -ENOMSG) return std::vector<uint32_t>{};  // the device has no such objects at all
  if (result < 0 || total >= handles.size()) return std::nullopt;
  return std::vector(handles.begin(), handles.begin() + total);
}

Result Uverbs::QueryRegion(uint64_t handle, QueriedRegion& region) const {
  uint32_t remote_key = 0;
  return Send(fd, &Builder(driver, UVERBS_OBJECT_MR, UVERBS_METHOD_QUERY_MR)
                       .Handle(UVERBS_ATTR_QUERY_MR_HANDLE, handle)
                       .Out(UVERBS_ATTR_QUERY_MR_RESP_LKEY, region.key)
                       .Out(UVERBS_ATTR_QUERY_MR_RESP_RKEY, remote_key)
                       .Out(UVERBS_ATTR_QUERY_MR_RESP_LENGTH, region.extent.length)
                       .Out(UVERBS_ATTR_QUERY_MR_RESP_IOVA, region.extent.iova));
}

Result Uverbs::QueryQp(uint32_t handle, uint32_t mask, ib_uverbs_query_qp_resp& answer) const {
  ib_uverbs_query_qp command{};
  command.qp_handle = handle;
  command.attr_mask = mask;
  command.response = reinterpret_cast<uintptr_t>(&answer);
  return WriteCommand(fd, IB_USER_VERBS_CMD_QUERY_QP, command, sizeof answer);
}

Result Uverbs::MoveQpToError(uint32_t handle) const {
  ib_uverbs_modify_qp command{};
  command.qp_handle = handle;
  command.attr_mask = verbs::kQpState;
  command.qp_state = static_cast<uint8_t>(verbs::QpState::kError);
  return WriteCommand(fd, IB_USER_VERBS_CMD_MODIFY_QP, command);
}

Result Uverbs::QueryFirmwareQp(uint32_t handle, uint32_t number, verbs::Inbox& found) const {
  std::array<std::byte, verbs::kQpBoxBytes> outbox{};
  const Result result = SendInbox(fd, verbs::vendor::kDevxQuery, handle,
                                  verbs::InboxForQp(verbs::kQueryQp, number), outbox);
  if (result == 0) found = verbs::Inbox::ParseQueriedQp(outbox);
  return result;
}

Result Uverbs::MoveFirmwareQpToError(uint32_t handle, uint32_t number) const {
  std::array<std::byte, 16> outbox{};
  return SendInbox(fd, verbs::vendor::kDevxModify, handle,
                   verbs::InboxForQp(verbs::kQpToError, number), outbox);
}

UniqueFd Uverbs::NewChannel() const {
  const ib_uverbs_create_comp_channel command{};
  ib_uverbs_create_comp_channel_resp response{};
  const Result result = Send(fd, &Builder::Legacy(driver, IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL)
                                      .In(UVERBS_ATTR_CORE_IN, verbs::BytesOf(command))
                                      .Out(UVERBS_ATTR_CORE_OUT, response));
  return UniqueFd(result < 0 ? result : response.fd);
}

bool Uverbs::Owns(int channel) const {
  // The kernel looks the channel up (EBADF) before it misses the mandatory attributes (EINVAL).
  return Send(fd, &Builder(driver, UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE)
                       .Handle(UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL,
                               static_cast<uint64_t>(channel))) == -EINVAL;
}

}  // namespace rdmashim::broker
