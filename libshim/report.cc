#include "libshim/report.h"

#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <array>
#include <atomic>
#include <cstring>
#include <utility>

#include "base/capabilities.h"
#include "libshim/settings.h"
#include "verbs/describe.h"

namespace rdmashim::shim {

void Report(LogLevel level, std::string_view message) {
  if (level > settings.level) return;
  const auto piece = [](std::string_view text) {
    return iovec{const_cast<char*>(text.data()), text.size()};
  };
  const std::array<iovec, 3> line = {piece("rdmashim: "), piece(message), piece("\n")};
  TEMP_FAILURE_RETRY(syscall(SYS_writev, STDERR_FILENO, line.data(), line.size()));
}

Result ReportBadWrite(const verbs::DecodeError& error) {
  static constinit std::atomic<bool> said = false;
  if (!said.exchange(true)) {
    Text text;
    verbs::DescribeError(text.Add("refused a write: "), error);
    Report(LogLevel::kWarn, text.view());
  }
  return -error.error;
}

void Trace(int fd, const verbs::Request& request, Result result, protocol::Slot& mailbox,
           unsigned trips) {
  if (!settings.tracing()) return;
  Text text;
  text.Add("[%ld] fd %d ", Syscall(SYS_gettid), fd);
  verbs::Describe(text, request);
  if (result >= 0) {
    text.Add(" = 0");
  } else {
    std::array<char, 64> buffer{};
    text.Add(" = -1 (%s)", strerror_r(static_cast<int>(-result), buffer.data(), buffer.size()));
  }
  constexpr std::array<std::array<char, 16>, 3> kSettings = {
      {{"sgid_index"}, {"traffic_class"}, {"sl"}}};
  for (const protocol::PathEdit& edit : std::exchange(mailbox.edits, {})) {
    if (edit.asked == edit.used || edit.setting >= kSettings.size()) continue;
    text.Add(", %s %u %s to %u", kSettings[edit.setting].data(), edit.asked,
             edit.is_applied ? "set" : "would be set", edit.used);
  }
  if (trips != 1) text.Add(" [%u trips]", trips);
  Report(LogLevel::kTrace, text.view());
}

}  // namespace rdmashim::shim
