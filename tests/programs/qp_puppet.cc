// qp_puppet DEVICE [TCP-PORT]: works RC QPs as it is told, so that a script can play a tenant or
// its neighbour. It takes commands from stdin, or from one caller of the port after another, and
// answers each with a line. That is an errno's name if the command has failed.
//
//   find ADDRESS                  the index of the RoCE v2 GID that has this address
//   make [NUMBER]                 the number of a new QP, which can receive once it is connected;
//                                 a confined puppet tells its broker that it has NUMBER instead
//   connect QP INDEX PEER NUMBER  from that GID to PEER's QP; PEER is an address, or "self"
//   send QP WORD
//   heard                         QP:WORD for each message that has come since the last time
//   state QP                      "ready" or "not-ready"
//   destroy QP
//   close                         releases the device, which the next command opens again
//   exit STATUS, _exit STATUS     leaves its QPs to the kernel
//
// Every sequence number starts at 0, as if a neighbour had guessed it.
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <sstream>
#include <string>

#include "bench/qp_states.h"
#include "tests/programs/own_mailbox.h"

namespace {

constexpr size_t kMostQps = 1024;
constexpr uint32_t kDepth = 4;
constexpr int kGidsSearched = 32;
constexpr unsigned kAccess = IBV_ACCESS_LOCAL_WRITE;
using Word = std::array<char, 16>;

// Ends a command.
struct Failure {
  int error;
};

void Check(bool worked, int error = 0) {
  if (!worked) throw Failure{error != 0 ? error : errno};
}

void CheckResult(int error) { Check(error == 0, error); }

template <typename T>
using Owned = std::unique_ptr<T, int (*)(T*)>;

template <typename T>
Owned<T> Own(T* object, int (*release)(T*)) {
  Check(object != nullptr);
  return {object, release};
}

template <typename T>
T Next(std::istream& words) {
  T value{};
  Check(static_cast<bool>(words >> value), EINVAL);
  return value;
}

ibv_gid GidOf(const std::string& address) {
  const std::string text = address.find(':') == std::string::npos ? "::ffff:" + address : address;
  ibv_gid gid{};
  Check(inet_pton(AF_INET6, text.c_str(), gid.raw) == 1, EINVAL);
  return gid;
}

ibv_context* Open(std::string_view name) {
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv_get_device_list(nullptr),
                                                                  ibv_free_device_list);
  for (ibv_device** device = list.get(); device != nullptr && *device != nullptr; ++device) {
    if (ibv_get_device_name(*device) == name) return ibv_open_device(*device);
  }
  throw Failure{ENODEV};
}

class Puppet {
 public:
  explicit Puppet(std::string_view device) : context_(Own(Open(device), ibv_close_device)) {}

  std::string Find(std::istream& words) {
    const ibv_gid wanted = GidOf(Next<std::string>(words));
    for (int index = 0; index < kGidsSearched; ++index) {
      ibv_gid_entry entry{};
      if (ibv_query_gid_ex(context_.get(), 1, index, &entry, 0) == 0 &&
          entry.gid_type == IBV_GID_TYPE_ROCE_V2 &&
          memcmp(entry.gid.raw, wanted.raw, sizeof wanted.raw) == 0) {
        return std::to_string(index);
      }
    }
    throw Failure{ENOENT};
  }

  std::string Make(std::istream& words) {
    Check(made_ < kMostQps, ENOSPC);
    ibv_qp_init_attr init = SmallestQp(cq_.get());
    init.cap = {kDepth, kDepth, 1, 1, sizeof(Word)};
    Owned<ibv_qp> qp = Own(ibv_create_qp(pd_.get(), &init), ibv_destroy_qp);
    if (uint32_t lie = 0; words >> lie) rdmashim::test::MisnameNewQp(qp->handle, lie);
    Check(MoveToInit(qp.get()));
    for (uint32_t i = 0; i < kDepth; ++i) Receive(qp.get(), made_ * kDepth + i);
    ++made_;
    const uint32_t number = qp->qp_num;
    qps_.emplace(number, std::move(qp));
    return std::to_string(number);
  }

  std::string Join(std::istream& words) {
    ibv_qp* qp = NextQp(words);
    ibv_qp_attr attr{};
    attr.timeout = 18;  // a second, as an emulated peer can be slow
    attr.retry_cnt = 7;
    ibv_ah_attr path{};
    path.port_num = path.is_global = 1;
    path.grh.hop_limit = 4;
    path.grh.sgid_index = Next<int>(words);
    if (const auto peer = Next<std::string>(words); peer != "self") {
      path.grh.dgid = GidOf(peer);
    } else {
      ibv_port_attr port{};
      CheckResult(ibv_query_port(context_.get(), 1, &port));
      path.dlid = port.lid;
      Check(ibv_query_gid(context_.get(), 1, path.grh.sgid_index, &path.grh.dgid) == 0);
    }
    Check(Connect(qp, path, Next<uint32_t>(words), attr));
    return "ok";
  }

  std::string Send(std::istream& words) {
    ibv_qp* qp = NextQp(words);
    Word word{};
    Next<std::string>(words).copy(word.data(), word.size() - 1);
    ibv_sge part{reinterpret_cast<uintptr_t>(word.data()), sizeof word, 0};
    ibv_send_wr request{};
    request.sg_list = &part;
    request.num_sge = 1;
    request.opcode = IBV_WR_SEND;
    request.send_flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED;
    ibv_send_wr* failed = nullptr;
    Check(ibv_post_send(qp, &request, &failed) == 0, EIO);
    return "ok";
  }

  std::string Heard(std::istream& /*words*/) {
    std::string heard;
    for (ibv_wc done{}; ibv_poll_cq(cq_.get(), 1, &done) == 1;) {
      if (done.status != IBV_WC_SUCCESS || done.opcode != IBV_WC_RECV) continue;
      heard += (heard.empty() ? "" : " ") + std::to_string(done.qp_num) + ":" +
               inbox_[done.wr_id].data();
      Receive(qps_.at(done.qp_num).get(), done.wr_id);
    }
    return heard;
  }

  std::string State(std::istream& words) {
    ibv_qp_attr attr{};
    ibv_qp_init_attr init{};
    CheckResult(ibv_query_qp(NextQp(words), &attr, IBV_QP_STATE, &init));
    return attr.qp_state == IBV_QPS_RTS ? "ready" : "not-ready";
  }

  std::string Destroy(std::istream& words) {
    qps_.erase(NextQp(words)->qp_num);
    return "ok";
  }

 private:
  ibv_qp* NextQp(std::istream& words) {
    const auto found = qps_.find(Next<uint32_t>(words));
    Check(found != qps_.end(), ESRCH);
    return found->second.get();
  }

  void Receive(ibv_qp* qp, uint64_t slot) {
    ibv_sge part{reinterpret_cast<uintptr_t>(inbox_[slot].data()), sizeof(Word), region_->lkey};
    ibv_recv_wr request{slot, nullptr, &part, 1};
    ibv_recv_wr* failed = nullptr;
    CheckResult(ibv_post_recv(qp, &request, &failed));
  }

  std::array<Word, kMostQps * kDepth> inbox_{};
  Owned<ibv_context> context_;
  Owned<ibv_pd> pd_ = Own(ibv_alloc_pd(context_.get()), ibv_dealloc_pd);
  Owned<ibv_cq> cq_ = Own(ibv_create_cq(context_.get(), 2 * kMostQps * kDepth, nullptr, nullptr, 0),
                          ibv_destroy_cq);
  Owned<ibv_mr> region_ =
      Own(ibv_reg_mr(pd_.get(), inbox_.data(), sizeof inbox_, kAccess), ibv_dereg_mr);
  std::map<uint32_t, Owned<ibv_qp>> qps_;
  size_t made_ = 0;
};

std::string Answer(std::optional<Puppet>& puppet, const char* device, const char* line) try {
  static const std::map<std::string, std::string (Puppet::*)(std::istream&)> kCommands = {
      {"find", &Puppet::Find},      {"make", &Puppet::Make},   {"connect", &Puppet::Join},
      {"send", &Puppet::Send},      {"heard", &Puppet::Heard}, {"state", &Puppet::State},
      {"destroy", &Puppet::Destroy}};
  std::istringstream words(line);
  const auto name = Next<std::string>(words);
  if (name == "exit") exit(Next<int>(words));
  if (name == "_exit") _exit(Next<int>(words));
  if (name == "close") {
    puppet.reset();
    return "ok";
  }
  const auto command = kCommands.find(name);
  Check(command != kCommands.end(), ENOSYS);
  if (!puppet) puppet.emplace(device);
  return (*puppet.*command->second)(words);
} catch (const Failure& failure) {
  const char* name = strerrorname_np(failure.error);
  return name != nullptr ? name : "EUNKNOWN";
}

void Serve(std::optional<Puppet>& puppet, const char* device, FILE* in, int out) {
  for (std::array<char, 256> line{}; fgets(line.data(), line.size(), in) != nullptr;) {
    dprintf(out, "%s\n", Answer(puppet, device, line.data()).c_str());
  }
}

// Returns -1 if it cannot.
int Listen(uint16_t port) {
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  const int yes = 1;
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
  const sockaddr_in address{AF_INET, htons(port), {}, {}};
  if (bind(listener, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) return -1;
  return listen(listener, 8) == 0 ? listener : -1;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 && argc != 3) {
    fputs("usage: qp_puppet DEVICE [TCP-PORT]\n", stderr);
    return 2;
  }
  std::optional<Puppet> puppet;
  if (argc == 2) {
    Serve(puppet, argv[1], stdin, STDOUT_FILENO);
    return 0;
  }
  signal(SIGPIPE, SIG_IGN);
  const int listener = Listen(strtoul(argv[2], nullptr, 10));
  for (int caller = 0; listener >= 0 && (caller = accept(listener, nullptr, nullptr)) >= 0;) {
    FILE* in = fdopen(caller, "r");
    Serve(puppet, argv[1], in, caller);
    fclose(in);
  }
  perror("qp_puppet");
  return 1;
}
