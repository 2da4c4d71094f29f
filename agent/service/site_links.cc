#include "agent/service/site_links.h"

#include <sys/stat.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/log.h"
#include "base/status_macros.h"

namespace rdmashim::agent {
namespace {

// Changes whenever the file does.
std::string StampOf(const std::string& path) {
  struct stat file {};
  if (stat(path.c_str(), &file) != 0) return "";
  return absl::StrCat(file.st_ino, " ", file.st_size, " ", file.st_ctim.tv_sec, " ",
                      file.st_ctim.tv_nsec);
}

std::string NamesOf(const SiteKeys& keys) {
  return absl::StrJoin(keys, ", ", [](std::string* out, auto& key) { *out += KeyName(key); });
}

// NOLINTNEXTLINE(misc-no-recursion): each call comes from the loop
void FollowKeys(Loop& loop, TlsLinks& links, const std::string& path, const std::string& stamp) {
  loop.After(absl::Seconds(5), [&loop, &links, path, stamp] {
    const std::string now = StampOf(path);
    if (now == stamp) return FollowKeys(loop, links, path, stamp);
    const auto keys = std::make_shared<absl::StatusOr<SiteKeys>>();
    const auto take = [&loop, &links, path, now, keys] {
      if (keys->ok()) {
        Log(LogLevel::kInfo, "the agent's keys are now " + NamesOf(**keys));
        links.SetKeys(**keys);
      } else {
        Log(LogLevel::kWarn, absl::StrCat("the agent keeps its keys: ", keys->status().message()));
      }
      FollowKeys(loop, links, path, absl::IsUnavailable(keys->status()) ? "being written" : now);
    };
    loop.Offload([keys, path] { *keys = ReadKeyFile(path); }, take);
  });
}

}  // namespace

absl::StatusOr<std::unique_ptr<TlsLinks>> ListenWithKeyFile(IoLoop& loop,
                                                            const std::string& endpoint,
                                                            const std::string& key_file) {
  ASSIGN_OR_RETURN(const Endpoint parsed, ParseEndpoint(endpoint, kLinkPort));
  const std::string stamp = StampOf(key_file);
  ASSIGN_OR_RETURN(const SiteKeys keys, ReadKeyFile(key_file));
  ASSIGN_OR_RETURN(std::unique_ptr<TlsLinks> links, TlsLinks::Listen(loop, parsed, keys));
  FollowKeys(loop, *links, key_file, stamp);
  // Only once the rest has started too.
  loop.Post([line = absl::StrCat("the agent listens on ", links->endpoint(), ", with the key",
                                 keys.size() == 1 ? " " : "s ", NamesOf(keys))] {
    Log(LogLevel::kInfo, line);
  });
  return links;
}

}  // namespace rdmashim::agent
