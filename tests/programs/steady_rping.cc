// Preloaded into rping. Before rdma-core 59, its main thread closes the event channel as it exits,
// while another thread is about to read from it. That thread then ends a good run with status 255.
#include <rdma/rdma_cma.h>

extern "C" [[gnu::visibility("default")]] void rdma_destroy_event_channel(
    rdma_event_channel* /*channel*/) {}
