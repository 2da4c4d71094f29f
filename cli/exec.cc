#include "cli/exec.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "broker/log.h"

namespace rdmashim::cli {

int Exec(const std::vector<std::string>& command) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (const std::string& word : command) argv.push_back(const_cast<char*>(word.c_str()));
  argv.push_back(nullptr);
  execvp(argv[0], argv.data());
  const int error = errno;
  broker::Log(protocol::LogLevel::kError,
              absl::StrCat("cannot run ", command[0], ": ", strerror(error)));
  constexpr int kNotExecutable = 126;
  constexpr int kNotFound = 127;
  return error == ENOENT ? kNotFound : kNotExecutable;
}

}  // namespace rdmashim::cli
