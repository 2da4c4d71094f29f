// Where audit records go: a file, one a line; a pipe, terminal or socket; or syslog.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "base/unique_fd.h"

namespace rdmashim::audit {

// Not thread-safe.
class Destination {
 public:
  // `name` is an absolute path, or policy::kSyslog. /dev/stdout and its like mean this process's.
  static absl::StatusOr<Destination> Open(const std::string& name);
  // Whether Open could succeed here. It makes no file.
  static absl::Status Check(const std::string& name);
  static bool IsInherited(const std::string& name);

  // Each returns 0, or the errno with which the record was lost. EAGAIN: a reader is not ready, and
  // nothing has been written. The first never waits for a reader, and the second waits a while.
  int TrySend(const std::string& record);
  int Send(const std::string& record);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] int fd() const { return fd_.get(); }

 private:
  enum class Kind : uint8_t { kFile, kStream, kSyslog };

  Destination(Kind kind, std::string name, UniqueFd fd)
      : kind_(kind), name_(std::move(name)), fd_(std::move(fd)) {}

  int FollowRotation();
  bool Lock();
  [[nodiscard]] bool EndsInPartOfLine() const;
  [[nodiscard]] int Reserve(size_t bytes) const;
  [[nodiscard]] bool TakeBack(size_t bytes) const;
  int Append(const std::string& record, bool owns_end);
  int SendToSyslog(const std::string& record, int flags) const;

  Kind kind_;
  std::string name_;
  UniqueFd fd_;
  UniqueFd folder_;  // of a file that can be rotated
  std::string file_;
  bool torn_ = false;        // this writer left it with part of a line
  bool lock_stuck_ = false;  // another holds the file's lock, and is not waited for again
};

}  // namespace rdmashim::audit
