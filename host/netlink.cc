#include "host/netlink.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <ranges>

#include "absl/cleanup/cleanup.h"

namespace rdmashim::host {
namespace {

// Zeros where the bytes run out.
template <typename T>
T Load(std::string_view bytes) {
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

void Skip(std::string_view& bytes, size_t size) {
  bytes.remove_prefix(std::min<size_t>(NLMSG_ALIGN(size), bytes.size()));
}

// It returns whether more messages are wanted.
using TakeMessage = absl::FunctionRef<bool(const nlmsghdr&, std::string_view body)>;

bool ForEachMessage(std::string_view datagram, TakeMessage take) {
  while (datagram.size() >= sizeof(nlmsghdr)) {
    const auto header = Load<nlmsghdr>(datagram.substr(0, sizeof(nlmsghdr)));
    if (header.nlmsg_len < sizeof header || header.nlmsg_len > datagram.size()) break;
    if (!take(header, datagram.substr(sizeof header, header.nlmsg_len - sizeof header)))
      return false;
    Skip(datagram, header.nlmsg_len);
  }
  return true;
}

std::string RequestOf(unsigned command, bool dump, const Attributes& attributes) {
  const auto flags = static_cast<uint16_t>(NLM_F_REQUEST | (dump ? NLM_F_DUMP : 0));
  return Message{{0, NldevType(command), flags, 0, 0}, attributes.Bytes()}.Bytes();
}

// Returns an errno.
int Converse(UniqueFd& kept, std::span<const std::byte> requests, TakeMessage take,
             std::span<char> room = {}) {
  if (!kept) kept = UniqueFd(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_RDMA));
  if (!kept) return errno;
  // The rest of an answer would pass for the next one.
  absl::Cleanup closer = [&kept] { kept = {}; };
  if (send(kept.get(), requests.data(), requests.size(), 0) < 0) return errno;

  // The kernel sizes its messages to the reader's buffer, and this is the least that clients have.
  std::array<char, 8192> datagram;  // NOLINT(*-member-init): it is about to be filled
  if (room.empty()) room = {datagram.data(), std::min<size_t>(getpagesize(), datagram.size())};
  while (true) {
    sockaddr_nl sender{};
    socklen_t sender_size = sizeof sender;
    // It answers within the send, and goes on with a dump within each read.
    const ssize_t size = recvfrom(kept.get(), room.data(), room.size(), MSG_DONTWAIT,
                                  reinterpret_cast<sockaddr*>(&sender), &sender_size);
    if (size < 0) return errno;
    if (sender.nl_pid == 0 && !ForEachMessage({room.data(), static_cast<size_t>(size)}, take))
      break;
  }
  std::move(closer).Cancel();
  return 0;
}

}  // namespace

void ForEachAttribute(std::string_view bytes,
                      absl::FunctionRef<void(uint16_t, std::string_view)> visit) {
  while (bytes.size() >= sizeof(nlattr)) {
    const auto header = Load<nlattr>(bytes.substr(0, sizeof(nlattr)));
    if (header.nla_len < sizeof header || header.nla_len > bytes.size()) return;
    visit(header.nla_type, bytes.substr(sizeof header, header.nla_len - sizeof header));
    Skip(bytes, header.nla_len);
  }
}

Attributes Attributes::Parse(std::string_view bytes) {
  Attributes parsed;
  ForEachAttribute(bytes, [&](uint16_t type, std::string_view value) {
    parsed.items.push_back({type, std::string(value)});
  });
  return parsed;
}

std::string Attributes::Bytes() const {
  std::string bytes;
  for (const Item& item : items) {
    bytes += BytesOf(nlattr{static_cast<uint16_t>(sizeof(nlattr) + item.value.size()), item.type});
    bytes += item.value;
    bytes.resize(NLA_ALIGN(bytes.size()));
  }
  return bytes;
}

const std::string* Attributes::Find(uint16_t id) const {
  const auto found = std::find_if(items.rbegin(), items.rend(),
                                  [id](const Item& item) { return item.id() == id; });
  return found == items.rend() ? nullptr : &found->value;
}

std::optional<uint32_t> Attributes::Number(uint16_t id) const {
  const std::string* value = Find(id);
  if (value == nullptr || value->size() < sizeof(uint32_t)) return std::nullopt;
  return Load<uint32_t>(*value);
}

std::string Attributes::Text(uint16_t id) const {
  const std::string* value = Find(id);
  return value == nullptr ? "" : value->substr(0, value->find('\0'));
}

Attributes& Attributes::Add(uint16_t id, uint32_t number) {
  items.push_back({id, BytesOf(number)});
  return *this;
}

std::vector<Message> Message::Parse(std::string_view datagram) {
  std::vector<Message> messages;
  ForEachMessage(datagram, [&](const nlmsghdr& header, std::string_view body) {
    messages.push_back({header, std::string(body)});
    return true;
  });
  return messages;
}

std::string Message::Bytes() const {
  nlmsghdr sized = header;
  sized.nlmsg_len = static_cast<uint32_t>(sizeof sized + body.size());
  return BytesOf(sized) + body;
}

Answer AskKernel(unsigned command, bool dump, const Attributes& attributes) {
  UniqueFd link;
  return AskKernelOn(link, command, dump, attributes);
}

Answer AskKernelOn(UniqueFd& kept, unsigned command, bool dump, const Attributes& attributes) {
  const std::string request = RequestOf(command, dump, attributes);
  Answer answer;
  const auto take = [&](const nlmsghdr& header, std::string_view body) {
    const bool is_end = header.nlmsg_type == NLMSG_DONE || header.nlmsg_type == NLMSG_ERROR;
    answer.dump = header.nlmsg_type == NLMSG_DONE;
    if (is_end) answer.error = -Load<int>(body);
    if (!is_end) answer.messages.push_back({header, std::string(body)});
    return dump && !is_end;
  };
  const int error = Converse(kept, std::as_bytes(std::span(request)), take);
  return error == 0 ? std::move(answer) : Answer{{}, error};
}

void DumpLargeObjects(unsigned command, const Attributes& attributes,
                      absl::FunctionRef<bool(std::string_view)> take) {
  const std::string request = RequestOf(command, true, attributes);
  std::vector<char> room(32 << 10);  // the most that the kernel fills
  UniqueFd link;
  const auto take_body = [&](const nlmsghdr& header, std::string_view body) {
    return header.nlmsg_type != NLMSG_DONE && header.nlmsg_type != NLMSG_ERROR && take(body);
  };
  Converse(link, std::as_bytes(std::span(request)), take_body, room);
}

void AskKernelEach(UniqueFd& kept, std::span<const std::byte> requests, size_t count,
                   absl::FunctionRef<void(size_t, std::string_view)> take) {
  size_t answered = 0;
  Converse(kept, requests, [&](const nlmsghdr& header, std::string_view body) {
    if (header.nlmsg_type != NLMSG_ERROR && header.nlmsg_seq < count) take(header.nlmsg_seq, body);
    return ++answered < count;
  });
}

bool HasExclusiveNamespaces() {
  const Answer answer = AskKernel(RDMA_NLDEV_CMD_SYS_GET, false, {});
  return !answer.messages.empty() &&
         Attributes::Parse(answer.messages[0].body).Text(RDMA_NLDEV_SYS_ATTR_NETNS_MODE).empty();
}

std::string DeviceName(uint32_t device_index) {
  const Answer answer = AskKernel(RDMA_NLDEV_CMD_GET, false,
                                  Attributes().Add(RDMA_NLDEV_ATTR_DEV_INDEX, device_index));
  if (answer.messages.empty()) return "";
  return Attributes::Parse(answer.messages[0].body).Text(RDMA_NLDEV_ATTR_DEV_NAME);
}

}  // namespace rdmashim::host
