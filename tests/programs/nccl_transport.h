// NCCL's own IB transport, which needs no GPU for host memory.
#pragma once

#include <dlfcn.h>
#include <link.h>

#include <array>
#include <cstdint>
#include <cstdlib>

namespace nccl {

// The start of the table, as version 12 of NCCL's interface for networks lays it out.
struct Transport {
  const char* name;
  int (*init)(void** context, uint64_t communicator, int* traffic_class, void* log, void* profile);
  int (*devices)(int* count);
  void* properties;
  int (*listen)(void* context, int device, void* handle, void** listener);
  int (*connect)(void* context, int device, void* handle, void** sender, void** offload);
  int (*accept)(void* listener, void** receiver, void** offload);
  int (*register_memory)(void* end, void* data, size_t size, int kind, void** region);
  void* register_dmabuf;
  int (*deregister)(void* end, void* region);
  int (*send)(void* sender, void* data, size_t size, int tag, void* region, void* profile,
              void** request);
  int (*receive)(void* receiver, int count, void** data, size_t* sizes, int* tags, void** regions,
                 void** profiles, void** request);
  void* flush;
  int (*test)(void* request, int* done, int* sizes);
  int (*close_sender)(void* sender);
  int (*close_receiver)(void* receiver);
};

using Handle = std::array<char, 128>;

// The library does not export the table, so `offset` is what `nm` gives for ncclNetIb. If the
// result is null, dlerror says why.
inline const Transport* LoadTransport(const char* path, const char* offset) {
  link_map* library = nullptr;
  void* const opened = dlopen(path, RTLD_LAZY);
  if (opened == nullptr || dlinfo(opened, RTLD_DI_LINKMAP, static_cast<void*>(&library)) != 0)
    return nullptr;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<Transport*>(library->l_addr + strtoul(offset, nullptr, 16));
}

}  // namespace nccl
