// An ordinary C++ program that opens files and a device at awkward moments, and says how it went.
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <stdexcept>

#include "absl/strings/str_cat.h"

namespace {

// Safe in a signal handler.
int OpenBoth() {
  int opened = 0;
  for (const char* path : {"/sys/class/infiniband/rxe0/node_type", "/dev/infiniband/uverbs0"}) {
    const int fd = open(path, O_RDONLY);
    opened += fd >= 0 && close(fd) == 0 ? 1 : 0;
  }
  return opened;
}

int before_main = 0;
volatile sig_atomic_t in_handler = 0;

[[gnu::constructor(101)]] void Begin() { before_main = OpenBoth(); }
[[gnu::destructor]] void End() { _exit(OpenBoth() == 2 ? 0 : 1); }

}  // namespace

int main() {
  std::ignore =
      signal(SIGUSR1, [](int /*signal*/) { in_handler = OpenBoth(); });  // NOLINT(*-signal-handler)
  std::ignore = raise(SIGUSR1);
  ibv_device** devices = ibv_get_device_list(nullptr);
  ibv_context* context = ibv_open_device(devices[0]);
  std::string buffer(1 << 20, 'x');
  const bool registered =
      ibv_reg_mr(ibv_alloc_pd(context), buffer.data(), buffer.size(), 0) != nullptr;
  try {
    throw std::runtime_error(absl::StrCat("opened ", before_main, " and ", int{in_handler},
                                          ", registered ", registered));
  } catch (const std::exception& error) {
    std::cout << error.what() << "\n" << std::flush;
  }
}
