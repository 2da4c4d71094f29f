// nccl_ring LIBRARY OFFSET RANK PORT HOST...: passes checked messages round a ring with NCCL's own
// IB transport, which needs no GPU for host memory. There is a HOST for each rank, which listens at
// PORT plus its rank. It goes on for $ROUNDS rounds, or for ever, and sleeps $PAUSE seconds in
// each.
//
// The library does not export that transport, so OFFSET is what `nm` gives for ncclNetIb.
#include <arpa/inet.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "tests/programs/nccl_transport.h"

namespace {

using nccl::Handle;
using nccl::Transport;

void Need(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "nccl_ring: %s failed\n", what);
  std::exit(1);
}

long Setting(const char* name, long otherwise) {
  return getenv(name) == nullptr ? otherwise : std::strtol(getenv(name), nullptr, 10);
}

// Gives `ours` to the rank before, and returns that of the rank after.
Handle Exchange(const Handle& ours, long own_port, const char* next_host, long next_port) {
  const int server = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address = {AF_INET, htons(own_port), {}, {}};
  auto* const any = reinterpret_cast<sockaddr*>(&address);
  Need(server >= 0 && bind(server, any, sizeof address) == 0 && listen(server, 1) == 0, "listen");
  address.sin_port = htons(next_port);
  Need(inet_pton(AF_INET, next_host, &address.sin_addr) == 1, "inet_pton");
  const int next = socket(AF_INET, SOCK_STREAM, 0);
  Need(next >= 0, "socket");
  while (connect(next, any, sizeof address) != 0) usleep(100'000);
  Handle theirs{};
  const int before = accept(server, nullptr, nullptr);
  Need(before >= 0 && write(before, ours.data(), ours.size()) == std::ssize(ours) &&
           recv(next, theirs.data(), theirs.size(), MSG_WAITALL) == std::ssize(theirs),
       "the exchange");
  return theirs;
}

// One direction of the ring.
struct End {
  void Register(const Transport& net) {
    constexpr int kHostMemory = 1;
    Need(net.register_memory(end, bytes.data(), bytes.size(), kHostMemory, &region) == 0, "regMr");
  }
  void Test(const Transport& net) {
    int size = 0;
    if (request != nullptr && done == 0) Need(net.test(request, &done, &size) == 0, "test");
  }

  void* end = nullptr;
  std::vector<char> bytes = std::vector<char>(1 << 17);
  void* region = nullptr;
  void* request = nullptr;
  int done = 0;
};

void Pass(const Transport& net, End& out, End& in, char letter) {
  std::ranges::fill(out.bytes, letter);
  out.request = in.request = nullptr;
  out.done = in.done = 0;
  void* data = in.bytes.data();
  size_t size = in.bytes.size();
  int tag = 0;
  void* profile = nullptr;
  while (out.done == 0 || in.done == 0) {
    if (in.request == nullptr)
      Need(net.receive(in.end, 1, &data, &size, &tag, &in.region, &profile, &in.request) == 0,
           "irecv");
    if (out.request == nullptr)
      Need(net.send(out.end, out.bytes.data(), size, tag, out.region, nullptr, &out.request) == 0,
           "isend");
    out.Test(net);
    in.Test(net);
    sched_yield();
  }
  Need(in.bytes == out.bytes, "the comparison");
}

}  // namespace

int main(int argc, char** argv) {
  Need(argc > 6, "the command line");
  const Transport* const loaded = nccl::LoadTransport(argv[1], argv[2]);
  Need(loaded != nullptr, dlerror());
  const Transport& net = *loaded;
  const long rank = std::strtol(argv[3], nullptr, 10);
  const long port = std::strtol(argv[4], nullptr, 10);
  const long next = (rank + 1) % (argc - 5);

  void* context = nullptr;
  int traffic_class = -1;
  int devices = 0;
  Need(net.init(&context, 0, &traffic_class, nullptr, nullptr) == 0 && net.devices(&devices) == 0 &&
           devices > 0,
       "init");
  Handle ours{};
  void* listener = nullptr;
  Need(net.listen(context, 0, ours.data(), &listener) == 0, "listen");
  Handle theirs = Exchange(ours, port + rank, argv[5 + next], port + next);
  End out;
  End in;
  for (void* offload = nullptr; out.end == nullptr || in.end == nullptr; sched_yield()) {
    if (out.end == nullptr)
      Need(net.connect(context, 0, theirs.data(), &out.end, &offload) == 0, "connect");
    if (in.end == nullptr) Need(net.accept(listener, &in.end, &offload) == 0, "accept");
  }
  out.Register(net);
  in.Register(net);
  for (long round = 0; round != Setting("ROUNDS", -1); ++round) {
    Pass(net, out, in, static_cast<char>(round + 1));
    if (round == 0 && rank == 0) dprintf(STDOUT_FILENO, "passed\n");
    if (const long pause = Setting("PAUSE", 0); pause != 0) sleep(pause);
  }
  Need(net.deregister(out.end, out.region) == 0 && net.deregister(in.end, in.region) == 0 &&
           net.close_sender(out.end) == 0 && net.close_receiver(in.end) == 0,
       "closing");
}
