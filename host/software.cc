#include "host/software.h"

#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "base/files.h"

namespace rdmashim::host {

bool KernelIsAtLeast(unsigned major_version, unsigned minor_version) {
  utsname names{};
  uname(&names);
  char* dot = nullptr;
  const unsigned long first = strtoul(names.release, &dot, 10);
  return std::pair(first, strtoul(dot + 1, nullptr, 10)) >=
         std::pair<unsigned long, unsigned long>(major_version, minor_version);
}

bool HasProvider(const std::string& driver) {
  return std::ranges::any_of(
      std::array{"/etc", "/usr/etc", "/usr/local/etc"}, [&](const char* top) {
        return Exists(absl::StrCat(top, "/libibverbs.d/", driver, ".driver"));
      });
}

// Each engine leaves one of these.
bool IsInContainer() {
  return access("/.dockerenv", F_OK) == 0 || access("/run/.containerenv", F_OK) == 0 ||
         getenv("KUBERNETES_SERVICE_HOST") != nullptr;
}

}  // namespace rdmashim::host
