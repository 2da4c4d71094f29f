#include "broker/rdma/rdma_cgroup.h"

#include <unistd.h>

#include "absl/strings/ascii.h"
#include "base/cgroups.h"
#include "base/files.h"
#include "base/path.h"

namespace rdmashim::broker {
namespace {

// The lines of rdma.max read "mlx5_0 hca_handle=2 hca_object=max".
bool LimitsObjects(const std::string& folder) {
  constexpr std::string_view kField = "hca_object=";
  const std::string text = ReadWholeFile(folder + "/rdma.max").value_or("");
  for (size_t at = 0; (at = text.find(kField, at)) != std::string::npos;) {
    at += kField.size();
    if (absl::ascii_isdigit(text[at])) return true;
  }
  return false;
}

}  // namespace

std::string RdmaCgroupToJoin(pid_t thread) {
  const std::string ours = CgroupOf(getpid(), "rdma");
  std::string theirs = CgroupOf(thread, "rdma");
  for (std::string folder = theirs; !IsWithin(ours, folder) && !folder.empty();
       folder = ParentOf(folder)) {
    if (LimitsObjects(folder)) return theirs;
  }
  return "";
}

}  // namespace rdmashim::broker
