// A stand-in for libcuda, with which `./dev gpu-check` is rehearsed. It computes on the CPU. Like a
// new release of the real one, it issues a control that the tables lack.
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <span>

#include "nvidia/abi.h"

namespace {

namespace nvidia = rdmashim::nvidia;

constexpr int kUnknownError = 999;

// The one allocation.
int memory = -1;

struct IpcHandle {
  std::array<char, 64> path;
};

int Map(void** address, int fd) {
  *address = mmap(nullptr, lseek(fd, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  return *address == MAP_FAILED ? kUnknownError : 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): these are CUDA's names
#pragma GCC visibility push(default)
extern "C" {

// STANDIN_NEEDS_CONTROL makes it fail if that control is refused.
int cuInit() {
  const int fd = open("/dev/nvidiactl", O_RDWR | O_CLOEXEC);
  std::array<uint32_t, 8> client = {0, 0, 0, 0x41};
  if (ioctl(fd, nvidia::EscapeRequest(0x2b, 32), client.data()) != 0) return kUnknownError;
  nvidia::Control control = {client[2], client[2], 0x20800a4c};
  ioctl(fd, nvidia::kControlRequest, &control);
  return control.status != 0 && getenv("STANDIN_NEEDS_CONTROL") != nullptr ? kUnknownError : 0;
}

int cuDeviceGet() { return 0; }
int cuDevicePrimaryCtxRetain() { return 0; }
int cuCtxSetCurrent() { return 0; }
int cuCtxSynchronize() { return 0; }
int cuModuleLoadData() { return 0; }
int cuModuleGetFunction() { return 0; }

int cuMemAlloc_v2(void** address, off_t size) {
  memory = memfd_create("memory", MFD_CLOEXEC);
  return ftruncate(memory, size) == 0 ? Map(address, memory) : kUnknownError;
}

int cuMemcpy(void* to, const void* from, size_t size) {
  std::memcpy(to, from, size);
  return 0;
}

int cuLaunchKernel(void* /*function*/, unsigned blocks, unsigned /*y*/, unsigned /*z*/,
                   unsigned threads, unsigned /*y*/, unsigned /*z*/, unsigned /*shared_bytes*/,
                   void* /*stream*/, uint32_t*** parameters) {
  uint32_t index = 0;
  for (uint32_t& value : std::span(*parameters[0], size_t{blocks} * threads))
    value = 3 * value + index++;
  return 0;
}

int cuIpcGetMemHandle(IpcHandle* handle) {
  snprintf(handle->path.data(), handle->path.size(), "/proc/%d/fd/%d", getpid(), memory);
  return 0;
}

int cuIpcOpenMemHandle_v2(void** address, IpcHandle handle) {
  return Map(address, open(handle.path.data(), O_RDWR | O_CLOEXEC));
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
