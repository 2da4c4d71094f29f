// Makes as many NVIDIA calls of each kind as a small CUDA program does, and prints the milliseconds
// that they took. It is for the stand-in driver.
#include <fcntl.h>
#include <sys/ioctl.h>

#include <array>
#include <chrono>
#include <iostream>

#include "nvidia/abi.h"

int main() {
  namespace nvidia = rdmashim::nvidia;
  const int control = open("/dev/nvidiactl", O_RDWR);
  const int gpu = open("/dev/nvidia1", O_RDWR);
  std::array<uint32_t, 256> parameters{};
  const auto address = reinterpret_cast<uintptr_t>(parameters.data());
  bool failed = false;
  uint32_t client = 0;
  const auto allocate = [&](uint32_t object_class, uint64_t pointer) {
    nvidia::Allocation call = {client, client, 0, object_class, pointer, 0, 0, 0, 0};
    failed |=
        ioctl(control, nvidia::EscapeRequest(nvidia::kAllocEscape, sizeof call), &call) != 0 ||
        call.status != 0;
    return call.hObjectNew;
  };

  const auto start = std::chrono::steady_clock::now();
  allocate(0x41, 0);
  client = allocate(0x41, 0);
  for (int i = 0; i < 3; ++i) allocate(0x80, address);
  for (int i = 0; i < 121; ++i) allocate(0xc6b5, address);
  for (int i = 0; i < 296; ++i) {
    nvidia::Control call = {client, client, 0x20801303, 0, address, sizeof parameters};
    failed |= ioctl(control, nvidia::kControlRequest, &call) != 0 || call.status != 0;
  }
  for (int i = 0; i < 5; ++i) {
    std::array<uint32_t, 14> pin = {client, client, 0, 0x71};
    failed |= ioctl(gpu, nvidia::EscapeRequest(0x27, sizeof pin), pin.data()) != 0;
  }
  std::cout
      << std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count()
      << "\n";
  return failed ? 1 : 0;
}
