#include "sysfs_overlay/netlink_view.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <map>

#include "absl/strings/str_cat.h"

namespace rdmashim::sysfs {
namespace {

using host::Answer;
using host::Attributes;
using host::BytesOf;
using host::Message;

enum class Kind : uint8_t {
  kPlain,      // about devices, ports or the system
  kChardev,    // names a node
  kSummary,    // counts every tenant's objects
  kObjects,    // lists them
  kCounters,   // a port's, or those bound to objects
  kPrivileged  // changes something, or dumps the firmware's state
};

struct Command {
  unsigned number;
  const char* name;
  Kind kind;
  uint16_t table = 0;        // the attribute that holds the objects
  const char* counted = "";  // what the summary calls them
};

#define COMMAND(name) RDMA_NLDEV_CMD_##name, #name
constexpr auto kCommands = std::to_array<Command>({
    {COMMAND(GET), Kind::kPlain},
    {COMMAND(PORT_GET), Kind::kPlain},
    {COMMAND(SYS_GET), Kind::kPlain},
    {COMMAND(STAT_GET_STATUS), Kind::kPlain},
    {COMMAND(GET_CHARDEV), Kind::kChardev},
    {COMMAND(RES_GET), Kind::kSummary},
    {COMMAND(RES_QP_GET), Kind::kObjects, RDMA_NLDEV_ATTR_RES_QP, "qp"},
    {COMMAND(RES_CM_ID_GET), Kind::kObjects, RDMA_NLDEV_ATTR_RES_CM_ID, "cm_id"},
    {COMMAND(RES_CQ_GET), Kind::kObjects, RDMA_NLDEV_ATTR_RES_CQ, "cq"},
    {COMMAND(RES_MR_GET), Kind::kObjects, RDMA_NLDEV_ATTR_RES_MR, "mr"},
    {COMMAND(RES_PD_GET), Kind::kObjects, RDMA_NLDEV_ATTR_RES_PD, "pd"},
    {COMMAND(RES_CTX_GET), Kind::kObjects, RDMA_NLDEV_ATTR_RES_CTX, "ctx"},
    {COMMAND(RES_SRQ_GET), Kind::kObjects, RDMA_NLDEV_ATTR_RES_SRQ, "srq"},
    {COMMAND(STAT_GET), Kind::kCounters},
    {COMMAND(SET), Kind::kPrivileged},
    {COMMAND(NEWLINK), Kind::kPrivileged},
    {COMMAND(DELLINK), Kind::kPrivileged},
    {COMMAND(SYS_SET), Kind::kPrivileged},
    {COMMAND(STAT_SET), Kind::kPrivileged},
    {COMMAND(STAT_DEL), Kind::kPrivileged},
    {COMMAND(RES_QP_GET_RAW), Kind::kPrivileged},
    {COMMAND(RES_CQ_GET_RAW), Kind::kPrivileged},
    {COMMAND(RES_MR_GET_RAW), Kind::kPrivileged},
});
#undef COMMAND

// The kernel gets a request made of these alone, never the program's bytes.
constexpr auto kPassedNumbers = std::to_array<uint16_t>(
    {RDMA_NLDEV_ATTR_DEV_INDEX, RDMA_NLDEV_ATTR_PORT_INDEX, RDMA_NLDEV_ATTR_RES_LQPN,
     RDMA_NLDEV_ATTR_RES_CM_IDN, RDMA_NLDEV_ATTR_RES_CQN, RDMA_NLDEV_ATTR_RES_MRN,
     RDMA_NLDEV_ATTR_RES_PDN, RDMA_NLDEV_ATTR_RES_CTXN, RDMA_NLDEV_ATTR_RES_SRQN});

// The kernel shows these to CAP_NET_ADMIN only, which the broker may have and the asker not.
constexpr auto kKeys = std::to_array<uint16_t>({RDMA_NLDEV_ATTR_RES_RKEY, RDMA_NLDEV_ATTR_RES_LKEY,
                                                RDMA_NLDEV_ATTR_RES_LOCAL_DMA_LKEY,
                                                RDMA_NLDEV_ATTR_RES_UNSAFE_GLOBAL_RKEY});

// Stands in for a hidden device's index, so that the kernel itself says that there is none.
constexpr uint32_t kNoDevice = UINT32_MAX;

// Rewrites the members of a nested attribute, and drops those for which `edit` returns false.
template <typename Edit>
size_t EditMembers(std::string& nested, Edit edit) {
  Attributes kept;
  for (const Attributes::Item& item : Attributes::Parse(nested).items) {
    Attributes member = Attributes::Parse(item.value);
    if (edit(member)) kept.items.push_back({item.type, member.Bytes()});
  }
  nested = kept.Bytes();
  return kept.items.size();
}

// One request's way to the kernel and back.
class Exchange {
 public:
  explicit Exchange(const NetlinkView& view) : view_(view) {}

  Answer Run(const Command& command, bool dump, const Attributes& request) {
    Attributes question;
    for (const uint16_t id : kPassedNumbers) {
      const std::optional<uint32_t> number = request.Number(id);
      if (!number) continue;
      question.Add(id, id == RDMA_NLDEV_ATTR_DEV_INDEX && !Shows(*number) ? kNoDevice : *number);
    }
    if (command.kind == Kind::kChardev) {
      const std::string type = request.Text(RDMA_NLDEV_ATTR_CHARDEV_TYPE);
      if (type != "uverbs" && (type != "rdma_cm" || !view_.shows_cm())) return {{}, ENOENT};
      question.items.push_back({RDMA_NLDEV_ATTR_CHARDEV_TYPE, type + '\0'});
    }
    // Counters that are bound to objects sum over tenants, and list their objects.
    if (command.kind == Kind::kCounters && request.Find(RDMA_NLDEV_ATTR_STAT_RES) != nullptr) {
      return {{}, dump ? 0 : EOPNOTSUPP, dump};
    }

    Answer answer = view_.ask(command.number, dump, question);
    const size_t found = answer.messages.size();
    std::vector<Message> shown;
    for (Message& message : answer.messages) {
      Attributes body = Attributes::Parse(message.body);
      if (!Edit(command, body)) continue;
      shown.push_back({message.header, body.Bytes()});
    }
    if (!dump && found != 0 && shown.empty()) answer.error = ENOENT;
    answer.messages = std::move(shown);
    return answer;
  }

 private:
  // It never lists the devices, as libibverbs asks a question about each of them.
  bool Shows(uint32_t index, const Attributes& about = {}) {
    const auto [known, is_new] = shown_.try_emplace(index, false);
    if (!is_new) return known->second;
    std::string name = about.Text(RDMA_NLDEV_ATTR_DEV_NAME);
    if (name.empty()) {
      const Answer device =
          view_.ask(RDMA_NLDEV_CMD_GET, false, Attributes().Add(RDMA_NLDEV_ATTR_DEV_INDEX, index));
      if (device.messages.empty()) return false;
      name = Attributes::Parse(device.messages[0].body).Text(RDMA_NLDEV_ATTR_DEV_NAME);
    }
    return known->second = view_.shows_device(name);
  }

  // Returns whether the message is to be shown.
  bool Edit(const Command& command, Attributes& body) {
    const std::optional<uint32_t> device = body.Number(RDMA_NLDEV_ATTR_DEV_INDEX);
    if (device && !Shows(*device, body)) return false;
    if (command.kind == Kind::kSummary) Recount(device.value_or(kNoDevice), body);
    if (command.kind != Kind::kObjects) return true;
    return body.Find(command.table) == nullptr ? EditObject(body) : EditTable(command, body) != 0;
  }

  [[nodiscard]] bool EditObject(Attributes& object) const {
    std::erase_if(object.items, [](const Attributes::Item& item) {
      return std::ranges::count(kKeys, item.id()) != 0;
    });
    const uint32_t thread = object.Number(RDMA_NLDEV_ATTR_RES_PID).value_or(0);
    return thread != 0 && view_.owns_thread(static_cast<pid_t>(thread));
  }

  // Returns how many objects are left.
  size_t EditTable(const Command& command, Attributes& body) const {
    size_t left = 0;
    for (Attributes::Item& item : body.items) {
      if (item.id() != command.table) continue;
      left += EditMembers(item.value, [&](Attributes& object) { return EditObject(object); });
    }
    return left;
  }

  [[nodiscard]] uint64_t CountOwn(uint32_t device, const std::string& name) const {
    const auto* command = std::ranges::find(kCommands, name, &Command::counted);
    if (command == kCommands.end() || command->kind != Kind::kObjects) return 0;
    const Answer answer =
        view_.ask(command->number, true, Attributes().Add(RDMA_NLDEV_ATTR_DEV_INDEX, device));
    uint64_t count = 0;
    for (const Message& message : answer.messages) {
      Attributes body = Attributes::Parse(message.body);
      count += EditTable(*command, body);
    }
    return count;
  }

  void Recount(uint32_t device, Attributes& body) const {
    for (Attributes::Item& summary : body.items) {
      if (summary.id() != RDMA_NLDEV_ATTR_RES_SUMMARY) continue;
      EditMembers(summary.value, [&](Attributes& entry) {
        const uint64_t own = CountOwn(device, entry.Text(RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_NAME));
        for (Attributes::Item& item : entry.items) {
          if (item.id() == RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_CURR) item.value = BytesOf(own);
        }
        return true;
      });
    }
  }

  const NetlinkView& view_;
  std::map<uint32_t, bool> shown_;
};

Answer Judge(const NetlinkView& view, const Message& request) {
  const uint16_t type = request.header.nlmsg_type;
  const auto* command = std::ranges::find(
      kCommands, type, [](const Command& one) { return host::NldevType(one.number); });
  if (command != kCommands.end() && command->kind != Kind::kPrivileged) {
    return Exchange(view).Run(*command, (request.header.nlmsg_flags & NLM_F_DUMP) != 0,
                              Attributes::Parse(request.body));
  }
  const bool known = command != kCommands.end();
  const int error = known ? EPERM : EINVAL;
  view.refused(known ? absl::StrCat("NLDEV_", command->name) : absl::StrCat("type ", type), error);
  return {{}, error};
}

}  // namespace

std::vector<std::string> NetlinkView::Serve(const Message& request, uint32_t port) const {
  std::vector<std::string> replies;
  const nlmsghdr& asked = request.header;
  const auto reply = [&](uint16_t type, uint16_t flags, const std::string& body) {
    replies.push_back(Message{{0, type, flags, asked.nlmsg_seq, port}, body}.Bytes());
  };
  const bool control =
      asked.nlmsg_type < NLMSG_MIN_TYPE || (asked.nlmsg_flags & NLM_F_REQUEST) == 0;
  const Answer answer = control ? Answer{} : Judge(*this, request);
  for (const Message& message : answer.messages) {
    reply(message.header.nlmsg_type, message.header.nlmsg_flags, message.body);
  }
  if (answer.dump) {
    reply(NLMSG_DONE, NLM_F_MULTI, BytesOf(-answer.error));
  } else if (answer.error != 0 || (asked.nlmsg_flags & NLM_F_ACK) != 0) {
    reply(NLMSG_ERROR, NLM_F_CAPPED, BytesOf(nlmsgerr{-answer.error, asked}));
  }
  return replies;
}

}  // namespace rdmashim::sysfs
