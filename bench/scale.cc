// scale PROCESSES QPS REGIONS: makes that many objects in all on the first device, and prints what
// one more command then costs. Run it under `rdmashim run`.
#include <infiniband/verbs.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <fstream>
#include <iostream>

#include "base/files.h"

namespace {

std::array<char, 64> buffer;

ibv_pd* Fill(long qps, long regions) {
  ibv_device** devices = ibv_get_device_list(nullptr);
  ibv_context* context =
      devices == nullptr || *devices == nullptr ? nullptr : ibv_open_device(*devices);
  if (context == nullptr) return nullptr;
  ibv_pd* pd = ibv_alloc_pd(context);
  ibv_qp_init_attr attr{};
  attr.send_cq = attr.recv_cq = ibv_create_cq(context, 1, nullptr, nullptr, 0);
  attr.cap = {1, 1, 1, 1, 0};
  attr.qp_type = IBV_QPT_RC;
  while (qps > 0 && ibv_create_qp(pd, &attr) != nullptr) --qps;
  while (regions > 0 && ibv_reg_mr_iova2(pd, &buffer, buffer.size(),
                                         reinterpret_cast<uintptr_t>(&buffer), 0) != nullptr) {
    --regions;
  }
  return qps + regions == 0 ? pd : nullptr;
}

// The largest of this user's, which is ours unless another sandbox is busier.
long BrokerKibibytes() {
  long most = 0;
  for (const std::string& process : rdmashim::ListFolder("/proc")) {
    if (rdmashim::ReadAttribute("/proc/" + process + "/comm") != "rdmashim") continue;
    long pages = 0;
    std::ifstream("/proc/" + process + "/statm") >> pages >> pages;
    most = std::max(most, pages * getpagesize() / 1024);
  }
  return most;
}

}  // namespace

int main(int argc, char** argv) {
  const long processes = argc == 4 ? strtol(argv[1], nullptr, 10) : 0;
  std::array<int, 2> filled{};
  std::array<int, 2> done{};
  if (processes < 1 || pipe(filled.data()) != 0 || pipe(done.data()) != 0) {
    std::cerr << "usage: scale PROCESSES QPS REGIONS\n";
    return 2;
  }
  const auto share = [&](const char* all) {
    return (strtol(all, nullptr, 10) + processes - 1) / processes;
  };
  char good = 1;
  for (long i = 1; i < processes && good != 0; ++i) {
    if (fork() == 0) {
      close(done[1]);
      good = static_cast<char>(Fill(share(argv[2]), share(argv[3])) != nullptr);
      _exit(write(filled[1], &good, 1) == 1 && read(done[0], &good, 1) == 0 ? 0 : 1);
    }
    if (read(filled[0], &good, 1) != 1) good = 0;
  }
  ibv_pd* pd = good != 0 ? Fill(share(argv[2]), share(argv[3])) : nullptr;
  if (pd == nullptr) {
    std::cerr << "scale: cannot make that many objects; check the device and `ulimit -l`\n";
    return 1;
  }
  constexpr int kPairs = 2000;
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < kPairs; ++i) {
    ibv_dereg_mr(
        ibv_reg_mr_iova2(pd, &buffer, buffer.size(), reinterpret_cast<uintptr_t>(&buffer), 0));
  }
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  std::cout << time.count() / (2 * kPairs) << " us a command; the broker has " << BrokerKibibytes()
            << " KiB\n";
  close(done[1]);
  while (wait(nullptr) > 0) {
  }
}
