// Each record reaches the audit log, or is counted there.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "audit/auditor.h"
#include "audit/log.h"
#include "base/files.h"
#include "policy/reader.h"
#include "tests/support/launch.h"

namespace rdmashim::test {
namespace {

class AuditLogTest : public testing::Test {
 protected:
  static std::shared_ptr<audit::AuditLog> Open(const std::string& name) {
    return std::make_shared<audit::AuditLog>(
        audit::Destination::Open(name).value(),
        [](uint64_t lost) { return absl::StrCat("lost ", lost); });
  }

  const Scratch folder_;
  const std::string path_ = folder_.path() + "/log";
};

TEST_F(AuditLogTest, IsForItsOwnerAlone) {
  const mode_t mask = umask(0);
  Open(path_);
  umask(mask);
  struct stat status {};
  ASSERT_EQ(stat(path_.c_str(), &status), 0);
  EXPECT_EQ(status.st_mode & 0777, 0600);
}

TEST_F(AuditLogTest, ARecordThatIsCutShortIsCountedAndTakenBack) {
  const auto log = Open(path_);
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit three_bytes = {3, before.rlim_max};
  const auto handler = signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &three_bytes);
  log->Write("first", 2);
  setrlimit(RLIMIT_FSIZE, &before);
  std::ignore = signal(SIGXFSZ, handler);
  EXPECT_THAT(log->TakeNotice(), testing::HasSubstr("ulimit -f"));
  EXPECT_EQ(log->Drain({}), 0);
  log->Write("second", 1);
  EXPECT_EQ(ReadFile(path_), "lost 2\nsecond\n");
}

TEST_F(AuditLogTest, ACommandWithoutARecordIsToldOnceOfALoss) {
  const policy::Policy settings = policy::ParsePolicy("audit.file = '" + path_ + "'", "p").value();
  audit::Auditor auditor("id", "hash", audit::OpenAuditLog(settings).value(), settings);
  const audit::Identity who = audit::Identity::Of(getpid());
  for (int i = 0; i < 2; ++i)
    auditor.Record({.who = who,
                    .command = "open",
                    .verdict = policy::Outcome::kRefused,
                    .cause = {.key = policy::Key::kDevices}});
  EXPECT_EQ(auditor.TakeNotice(), "");
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit no_room = {0, before.rlim_max};
  const auto handler = signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &no_room);
  auditor.Change("other", std::nullopt, settings);  // writes the repeat
  setrlimit(RLIMIT_FSIZE, &before);
  std::ignore = signal(SIGXFSZ, handler);
  EXPECT_THAT(auditor.TakeNotice(), testing::HasSubstr("ulimit -f"));
  EXPECT_EQ(auditor.TakeNotice(), "");
}

TEST_F(AuditLogTest, BeginsALineAfterWhatAnotherWriterLeftTorn) {
  const auto log = Open(folder_.Write("log", "whole\nto"));
  log->Write("first", 1);
  std::ofstream(path_, std::ios::app) << "rn";
  log->Write("second", 1);
  EXPECT_EQ(ReadFile(path_), "whole\nto\nfirst\nrn\nsecond\n");
}

TEST_F(AuditLogTest, WritersThatMeetTheirLimitsNeitherTearNorLoseAnothersRecords) {
  constexpr int kRecords = 3000;
  const std::string record(99, 'x');
  std::vector<pid_t> writers;
  for (int i = 0; i < 3; ++i) {
    writers.push_back(fork());
    if (writers.back() != 0) continue;
    std::ignore = signal(SIGXFSZ, SIG_IGN);
    audit::Destination file = audit::Destination::Open(path_).value();
    // Each of their records finds room for only a part of itself.
    for (struct stat status{}; stat(path_.c_str(), &status) == 0;) {
      if (status.st_size >= off_t{kRecords} * 100) _exit(0);
      const rlimit limit = {static_cast<rlim_t>(status.st_size / 100 * 100 + 30), RLIM_INFINITY};
      setrlimit(RLIMIT_FSIZE, &limit);
      file.Send(std::string(99, 'y'));
      usleep(50);
    }
    _exit(1);
  }
  const auto log = Open(path_);
  std::string expected;
  for (int i = 0; i < kRecords; ++i) {
    log->Write(record, 1);
    expected += record + "\n";
    usleep(20);
  }
  for (const pid_t writer : writers) waitpid(writer, nullptr, 0);
  EXPECT_TRUE(ReadFile(path_) == expected);
}

TEST_F(AuditLogTest, AReaderThatKeepsTheLockHoldsUpOnlyOneRecord) {
  const auto log = Open(path_);
  const UniqueFd reader(open(path_.c_str(), O_RDONLY));
  ASSERT_EQ(flock(reader.get(), LOCK_EX), 0);
  const auto began = std::chrono::steady_clock::now();
  for (int i = 0; i < 500; ++i) log->Write("a", 1);
  EXPECT_LT(std::chrono::steady_clock::now() - began, std::chrono::seconds(20));
  EXPECT_EQ(ReadFile(path_).size(), 1000);
}

TEST_F(AuditLogTest, FollowsEachKindOfRotationButNoLink) {
  namespace fs = std::filesystem;
  const auto log = Open(path_);
  log->Write("old", 1);
  fs::rename(path_, path_ + ".1");
  log->Write("after a rename", 1);
  EXPECT_EQ(ReadFile(path_ + ".1") + ReadFile(path_), "old\nafter a rename\n");
  fs::remove(path_);
  log->Write("after a removal", 1);
  EXPECT_EQ(ReadFile(path_), "after a removal\n");
  fs::resize_file(path_, 0);
  log->Write("after a truncation", 1);
  EXPECT_EQ(ReadFile(path_), "after a truncation\n");

  const std::string other = folder_.Write("other", "");
  for (const auto make : {symlink, link}) {
    fs::remove(path_);
    ASSERT_EQ(make(other.c_str(), path_.c_str()), 0);
    log->Write("steered", 1);
  }
  EXPECT_EQ(ReadFile(other), "");
  EXPECT_EQ(log->lost(), 2);
}

TEST_F(AuditLogTest, SharesItsPlaceInAFileWithTheProgram) {
  const UniqueFd output(open(path_.c_str(), O_WRONLY | O_CREAT, 0600));
  Open(absl::StrCat("/dev/fd/", output.get()))->Write("record", 1);
  WriteAll(output.get(), "program\n");
  EXPECT_EQ(ReadFile(path_), "record\nprogram\n");
}

TEST_F(AuditLogTest, AReaderThatStallsHoldsNobodyUpAndLearnsWhatItMissed) {
  ASSERT_EQ(mkfifo(path_.c_str(), 0600), 0);
  const UniqueFd keeps_it_open(open(path_.c_str(), O_RDONLY | O_NONBLOCK));
  auto log = Open(path_);
  const std::string record(999, 'x');
  const size_t total = audit::AuditLog::kMostQueuedBytes / 1000 + 500;
  for (size_t i = 0; i < total; ++i) log->Write(record, 1);
  const uint64_t lost = log->lost();
  EXPECT_THAT(lost, testing::AllOf(testing::Gt(0), testing::Le(500)));
  EXPECT_GT(log->Drain(std::chrono::milliseconds(1)), lost);

  std::string text;
  std::thread reader([&] { text = ReadWholeFile(path_).value(); });
  EXPECT_EQ(log->Drain(std::chrono::seconds(30)), 0);
  log.reset();
  reader.join();
  const std::vector<std::string> lines = absl::StrSplit(text, '\n', absl::SkipEmpty());
  EXPECT_EQ(std::ranges::count(lines, record), total - lost);
  EXPECT_EQ(lines.back(), absl::StrCat("lost ", lost));
}

}  // namespace
}  // namespace rdmashim::test
