// Finding the audit records in a log as people have it: with syslog's prefixes, among other
// programs' lines, or joined to files that are not text.
#pragma once

#include <functional>
#include <string>

#include "absl/status/status.h"
#include "base/json.h"

namespace rdmashim::audit {

struct LogLine {  // NOLINT(bugprone-exception-escape): moving a Json does not throw
  enum class Kind : uint8_t {
    kRecord,      // it is meant as one; its fields have not been checked
    kUnreadable,  // it may hold records
    kOther,       // another program's
  };

  Kind kind;
  Json record{};
  std::string cause{};  // why it is unreadable, and the remedy
};

// Visits each line that is not blank, with its number, until the visitor fails.
absl::Status ForEachLogLine(const std::string& path,
                            const std::function<absl::Status(size_t, const LogLine&)>& visit);

}  // namespace rdmashim::audit
