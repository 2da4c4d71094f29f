#include "audit/unobserved.h"

#include <syslog.h>

#include "absl/strings/str_cat.h"
#include "base/printable.h"

namespace rdmashim::audit {

void RecordObjection(Auditor& auditor, pid_t process, const std::string& reason) {
  const policy::Need need = {.key = policy::Key::kProtocol};
  std::ignore = auditor.Record({.who = Identity::Of(process),
                                .command = "start",
                                .needs = {&need, 1},
                                .verdict = policy::Outcome::kWouldRefuse,
                                .variant = std::hash<std::string>()(reason),
                                .cause = need,
                                .reason = reason});
}

void ReportUnobserved(const std::string& what, const absl::Status& cause) {
  ReportToSyslog(absl::StrCat(what, " runs unrecorded: ", cause.message()));
}

void ReportToSyslog(const std::string& warning) {
  openlog("rdmashim", LOG_PID, LOG_AUTHPRIV);
  syslog(LOG_WARNING, "%s", Printable(warning).c_str());
  closelog();
}

}  // namespace rdmashim::audit
