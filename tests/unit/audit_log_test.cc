#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "audit/log.h"
#include "tests/support/launch.h"

namespace rdmashim::test {
namespace {

TEST(AuditLog, IsForItsOwnerAlone) {
  const Scratch folder;
  const std::string path = folder.path() + "/log";
  const mode_t mask = umask(0);
  EXPECT_TRUE(audit::AuditLog::Open(path).ok());
  umask(mask);
  struct stat status {};
  ASSERT_EQ(stat(path.c_str(), &status), 0);
  EXPECT_EQ(status.st_mode & 0777, 0600);
}

TEST(AuditLog, ARecordThatIsCutShortDoesNotSpoilTheNext) {
  const Scratch folder;
  const std::string path = folder.path() + "/log";
  audit::AuditLog log = audit::AuditLog::Open(path).value();
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit three_bytes = {3, before.rlim_max};
  setrlimit(RLIMIT_FSIZE, &three_bytes);
  const int error = log.Write("first");
  setrlimit(RLIMIT_FSIZE, &before);
  EXPECT_EQ(error, ENOSPC);
  EXPECT_EQ(log.Write("second"), 0);
  EXPECT_EQ(ReadFile(path), "fir\nsecond\n");
}

}  // namespace
}  // namespace rdmashim::test
