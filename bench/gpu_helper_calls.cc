// Starts gpu.strict's helper, has it make a small CUDA program's 427 calls on /dev/null, and prints
// the milliseconds that this took. It needs no driver.
#include <fcntl.h>

#include <array>
#include <chrono>
#include <iostream>

#include "broker/session/gpu_helper.h"
#include "nvidia/abi.h"

int main(int /*argc*/, char** argv) {
  if (argv[0] == rdmashim::broker::kGpuHelperName) rdmashim::broker::RunGpuHelper();
  rdmashim::broker::GpuHelpers helpers;
  const int null = open("/dev/null", O_RDWR);
  if (null < 0) return 1;
  std::array<std::byte, 2048> copy{};
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < 427; ++i) {
    auto helper = helpers.Take(getpid());
    if (!helper.ok() || (*helper)->Ioctl({rdmashim::UniqueFd(dup(null)), {}},
                                         rdmashim::nvidia::kControlRequest, copy) != -ENOTTY) {
      return 1;
    }
    helpers.Keep(*std::move(helper));
  }
  std::cout
      << std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count()
      << "\n";
}
