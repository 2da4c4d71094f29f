// Defaults for MPI ranks that are confined one by one. Sandboxes cannot reach into each other with
// process_vm_readv or /proc/PID/fd, which shared-memory transports try and do not survive. With
// these they copy through shared memory instead.
#include <array>
#include <cstring>

#include "libshim/next.h"
#include "libshim/visibility.h"

namespace rdmashim::shim {
namespace {

struct Default {
  std::array<char, 48> name;
  std::array<char, 8> value;
};

constinit auto defaults = std::to_array<Default>({
    {{"UCX_MODULES"}, {"^cma"}},
    {{"UCX_POSIX_USE_PROC_LINK"}, {"n"}},
    {{"OMPI_MCA_btl_vader_single_copy_mechanism"}, {"none"}},  // Open MPI 4
    {{"OMPI_MCA_smsc"}, {"^cma"}},                             // and 5
    {{"MPIR_CVAR_CH4_CMA_ENABLE"}, {"0"}},
    {{"FI_SHM_DISABLE_CMA"}, {"1"}},
});

}  // namespace

RDMASHIM_WRAP(char*, getenv, (const char* name)) {
  char* const value = real_getenv(name);
  if (value != nullptr || !view->is_one_rank) [[likely]] {
    return value;
  }
  for (Default& one : defaults) {
    if (strcmp(name, one.name.data()) == 0) return one.value.data();
  }
  return nullptr;
}

}  // namespace rdmashim::shim

// AddressSanitizer's runtime stops a program in which another library comes before it. These
// wrappers pass every call on to it, so it need not.
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "verify_asan_link_order=0";
}
