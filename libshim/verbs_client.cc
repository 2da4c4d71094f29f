#include "libshim/verbs_client.h"

#include <algorithm>
#include <cstring>

#include "libshim/doorbell.h"
#include "libshim/report.h"
#include "libshim/settings.h"
#include "libshim/slot.h"
#include "libshim/user_memory.h"
#include "verbs/layout.h"
#include "verbs/legacy.h"

namespace rdmashim::shim {
namespace {

using verbs::Attribute;
using verbs::IoctlHeader;
using verbs::Request;

// Cuts the value to the output's length, as the kernel would.
void FillOutput(const Request& request, uint16_t id, verbs::Bytes value, ib_uverbs_attr* attrs) {
  const Attribute* output = request.FindAttribute(id);
  if (output == nullptr) return;
  const size_t size = std::min<size_t>(output->wire.len, value.size());
  if (!IsUsable(ToPointer(output->wire.data), size, Use::kWrite)) return;
  std::memcpy(ToPointer(output->wire.data), value.data(), size);
  attrs[output->index].flags |= UVERBS_ATTR_F_VALID_OUTPUT;
}

Result RunInCaller(const DeviceFd& device, Slot& slot, const Request& request,
                   ib_uverbs_attr* attrs) {
  if (const Result result = device.process->MapWindow(); result < 0) return result;
  verbs::WriteTail(request, slot.tail());
  const Result result = slot.SendSealed(device.fd, request);
  verbs::ReadTail(request, slot.tail(), attrs);
  if (result == 0 &&
      request.Is(verbs::MethodKey(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT))) {
    const protocol::ContextFacts facts = slot.mailbox().context;
    FillOutput(request, UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, verbs::BytesOf(facts.vectors),
               attrs);
    FillOutput(request, UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, verbs::BytesOf(facts.core_support),
               attrs);
  }
  if (result == 0 && request.command->creates == verbs::Resource::kQp) {
    slot.mailbox().new_qp = NewQpOf(request, attrs).Pack();
  }
  return result;
}

Result RunInBroker(const DeviceFd& device, Slot& slot, const Request& request,
                   ib_uverbs_attr* attrs, uint64_t operand) {
  for (const Attribute& output : request.attributes) {
    if (output.kind != verbs::Kind::kOut) continue;
    if (!IsUsable(ToPointer(output.wire.data), output.wire.len, Use::kWrite)) return -EFAULT;
  }

  protocol::Slot& mailbox = slot.mailbox();
  mailbox.written_outputs = 0;
  const Result result = slot.Post(protocol::Op::kVerbs, device.fd, operand);
  size_t offset = 0;
  for (const Attribute& output : request.attributes) {
    if (!verbs::IsOutput(output.kind)) continue;
    if (output.kind == verbs::Kind::kNewHandle && result == 0) {
      attrs[output.index].data = verbs::Load<uint64_t>(mailbox.response, offset);
    } else if ((mailbox.written_outputs & 1U << output.place) != 0 && output.wire.len != 0) {
      std::memcpy(ToPointer(output.wire.data), &mailbox.response[offset], output.wire.len);
      attrs[output.index].flags |= UVERBS_ATTR_F_VALID_OUTPUT;
    }
    offset += verbs::PackedBytes(output);
  }

  if (const std::optional<uint64_t> handle = request.Number(verbs::Role::kHandle)) {
    MarkQp(*device.process, device.fd, static_cast<uint32_t>(*handle),
           result == 0 && verbs::IsSharedDoorbell(request));
  }
  return result;
}

Result FetchGids(const DeviceFd& device, Slot& slot, const Request& request, ib_uverbs_attr* attrs,
                 const GidQuery& query) {
  const uint32_t changes = device.process->gids.Changes(*device.process->mailbox);
  slot.mailbox().gids.events = -1;
  slot.mailbox().gids.count = 0;
  const Result result = RunInBroker(device, slot, request, attrs, protocol::kWantsGids);
  device.process->gids.Keep(query, slot.mailbox().gids, changes);
  return result;
}

// `wanted` is the request itself, if its port's table is to come with the answer. This large frame
// is kept apart, as IsUsable takes a system call for a request that lies beyond it.
[[gnu::noinline]] Result SendVerbs(const DeviceFd& device, void* argument, const GidQuery* wanted) {
  Slot slot(*device.process);
  Request request;
  if (const Result result = GatherVerbs(device.fd, argument, slot, request); result < 0)
    return result;
  Result result = slot.CheckEarly(request);
  if (result == 0) {
    auto* const attrs = static_cast<ib_uverbs_ioctl_hdr*>(argument)->attrs;
    const bool in_broker =
        request.command->executor == verbs::Executor::kBroker || verbs::IsSharedDoorbell(request);
    result = wanted != nullptr ? FetchGids(device, slot, request, attrs, *wanted)
             : in_broker       ? RunInBroker(device, slot, request, attrs, 0)
                               : RunInCaller(device, slot, request, attrs);
    if (result < 0) slot.NoteFailure(request);
  }
  Trace(device.fd, request, result, slot.mailbox(), slot.trips());
  return result;
}

[[gnu::noinline]] void TraceAnswered(const DeviceFd& device, void* argument, Result result) {
  Slot slot(*device.process);
  if (Request request; GatherVerbs(device.fd, argument, slot, request) == 0)
    Trace(device.fd, request, result, slot.mailbox(), 0);
}

// The very write that rxe's provider makes.
bool TryDoorbell(const DeviceFd& device, verbs::Bytes written) {
  constexpr size_t kSize = sizeof(ib_uverbs_cmd_hdr) + sizeof(ib_uverbs_post_send);
  if (written.size() != kSize || settings.tracing()) return false;
  const auto header = verbs::Load<ib_uverbs_cmd_hdr>(written);
  const auto post = verbs::Load<ib_uverbs_post_send>(written, sizeof header);
  void* const response = ToPointer(post.response);
  if (header.command != IB_USER_VERBS_CMD_POST_SEND || header.in_words != kSize / 4 ||
      header.out_words != 1 || post.wr_count != 0 || post.sge_count != 0 ||
      !IsUsable(response, sizeof(ib_uverbs_post_send_resp), Use::kWrite) ||
      !RingWithoutWaiting(*device.process, device.fd, post.qp_handle)) {
    return false;
  }
  std::memset(response, 0, sizeof(ib_uverbs_post_send_resp));
  return true;
}

// A recent kernel fails the legacy GET_CONTEXT inside INVOKE_WRITE, as it takes the attribute with
// the command's number for a list of capability fds. These two methods do the same work.
Result GetContextByMethods(const DeviceFd& device, const verbs::Builder& legacy) {
  ib_uverbs_get_context_resp response{};
  void* answer = nullptr;
  verbs::Builder context(device.info.driver, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT);
  context.Out(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, response.num_comp_vectors);
  for (const ib_uverbs_attr& attr : std::span(legacy.attrs).first(legacy.header.num_attrs)) {
    if (attr.attr_id == UVERBS_ATTR_CORE_OUT) answer = ToPointer(attr.data);
    if (attr.attr_id == UVERBS_ATTR_UHW_IN || attr.attr_id == UVERBS_ATTR_UHW_OUT)
      context.Add(attr.attr_id, attr.len, attr.data);
  }
  if (answer == nullptr || !IsUsable(answer, sizeof response, Use::kWrite)) return -EFAULT;
  verbs::Builder events(device.info.driver, UVERBS_OBJECT_ASYNC_EVENT,
                        UVERBS_METHOD_ASYNC_EVENT_ALLOC);
  events.Handle(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, 0);
  for (verbs::Builder* const method : {&context, &events}) {
    if (const Result result = VerbsIoctl(device, method); result < 0) return result;
  }
  response.async_fd = static_cast<uint32_t>(events.attrs[0].data);
  std::memcpy(answer, &response, sizeof response);
  return 0;
}

}  // namespace

Result GatherVerbs(int fd, const void* argument, Slot& slot, Request& request) {
  protocol::Slot& mailbox = slot.mailbox();
  if (!IsUsable(argument, sizeof(IoctlHeader), Use::kRead)) return -EFAULT;
  IoctlHeader header{};
  std::memcpy(&header, argument, sizeof header);
  std::memcpy(mailbox.request.data(), &header, sizeof header);
  // The decoder refuses a request of any other length by its header alone.
  if (header.length == sizeof header + header.num_attrs * sizeof(ib_uverbs_attr)) {
    if (!IsUsable(argument, header.length, Use::kRead)) return -EFAULT;
    std::memcpy(mailbox.request.data(), argument, header.length);
  }
  const auto decode = settings.observes ? verbs::DecodeObservedVerbs : verbs::DecodeVerbs;
  if (const auto error = decode(mailbox.request, request)) {
    return slot.SendUndecodable(protocol::Op::kVerbs, fd, request, error);
  }
  for (const Attribute& attribute : request.attributes) {
    const size_t size = attribute.payload.size();
    if (size == 0) continue;
    const void* source = ToPointer(attribute.wire.data);
    if (!IsUsable(source, size, Use::kRead)) return -EFAULT;
    std::memcpy(const_cast<std::byte*>(attribute.payload.data()), source, size);
  }
  mailbox.request_bytes = static_cast<uint32_t>(request.size);
  const bool has_outputs = request.attributes.inputs() != request.attributes.size();
  return !has_outputs || IsUsable(argument, header.length, Use::kWrite) ? 0 : -EFAULT;
}

protocol::NewQp NewQpOf(const Request& request, const ib_uverbs_attr* attrs) {
  const auto output = [&](uint16_t id) -> verbs::Bytes {
    const Attribute* found = request.FindAttribute(id);
    if (found == nullptr) return {};
    return {static_cast<const std::byte*>(ToPointer(found->wire.data)), found->wire.len};
  };
  if (request.command->key.family == verbs::Family::kLegacy) {
    const auto response = verbs::Load<ib_uverbs_create_qp_resp>(output(UVERBS_ATTR_CORE_OUT));
    return {response.qp_handle, response.qpn};
  }
  const Attribute* handle = request.FindAttribute(UVERBS_ATTR_CREATE_QP_HANDLE);
  return {handle == nullptr ? 0 : static_cast<uint32_t>(attrs[handle->index].data),
          verbs::Load<uint32_t>(output(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM))};
}

Result VerbsIoctl(const DeviceFd& device, void* argument) {
  Process& process = *device.process;
  const std::optional<GidQuery> query = GidQuery::Of(device.fd, device.info, argument);
  bool wants_gids = false;
  const std::optional<Result> known =
      query ? process.gids.Answer(*query, *process.mailbox, wants_gids) : std::nullopt;
  if (!known) return SendVerbs(device, argument, wants_gids ? &*query : nullptr);
  if (settings.tracing()) TraceAnswered(device, argument, *known);
  return *known;
}

std::optional<Result> ContinueGidScan(int fd, void* argument) {
  if (!MayBeDevice(fd) || settings.tracing()) return std::nullopt;
  Process& process = *Process::Peek();
  const std::optional<GidQuery> query = GidQuery::Of(fd, process.File(fd), argument);
  return query ? process.gids.AnswerAgain(*query, *process.mailbox) : std::nullopt;
}

Result VerbsWrite(const DeviceFd& device, const void* buffer, size_t size) {
  if (!IsUsable(buffer, size, Use::kRead)) return -EFAULT;
  const verbs::Bytes written(static_cast<const std::byte*>(buffer), size);
  if (TryDoorbell(device, written)) return 0;
  verbs::Builder ioctl(0, 0, 0);
  if (const auto error = verbs::ConvertWrite(written, device.info.driver, ioctl)) {
    return ReportBadWrite(error);
  }
  const bool gets_context =
      verbs::Load<ib_uverbs_cmd_hdr>(written).command == IB_USER_VERBS_CMD_GET_CONTEXT;
  return gets_context ? GetContextByMethods(device, ioctl) : VerbsIoctl(device, &ioctl);
}

}  // namespace rdmashim::shim
