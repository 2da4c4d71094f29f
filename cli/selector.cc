#include "cli/selector.h"

#include <sys/stat.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/cgroups.h"
#include "base/credentials.h"
#include "base/files.h"
#include "base/printable.h"
#include "cli/brokers.h"

namespace rdmashim::cli {
namespace {

using Ids = std::vector<std::string>;

template <typename Predicate>
Ids IdsWhere(const Json& sandboxes, Predicate matches) {
  Ids ids;
  for (const Json& sandbox : sandboxes) {
    if (matches(sandbox)) ids.push_back(sandbox["sandbox"]);
  }
  return ids;
}

// The inode of the view that the shim has mapped in the process, or null.
Json ViewOf(pid_t process) {
  const std::string maps = ReadWholeFile(absl::StrCat("/proc/", process, "/maps")).value_or("");
  for (const absl::string_view line : absl::StrSplit(maps, '\n')) {
    const std::vector<absl::string_view> fields = absl::StrSplit(line, ' ', absl::SkipEmpty());
    uint64_t inode = 0;
    if (fields.size() > 5 && fields[5] == "/memfd:rdmashim-view" &&
        absl::SimpleAtoi(fields[4], &inode)) {
      return inode;
    }
  }
  return nullptr;
}

// The kernel does not say whose filter a process is under. An imposed sandbox has a cgroup. In any
// other, the process or one of its ancestors is the first one, or has the shim.
Ids IdsOfProcess(const Json& sandboxes, pid_t process) {
  const std::string cgroup = CgroupOf(process, "pids");
  Ids ids = IdsWhere(sandboxes, [&](const Json& sandbox) {
    const Json given = sandbox.value("cgroup", Json());
    const std::string top = given.is_string() ? given.get<std::string>() : "";
    return sandbox["uid"] == 0 && !top.empty() && top != kCgroupMount && IsWithin(cgroup, top);
  });
  for (absl::StatusOr<Credentials> one = Credentials::Read(process); ids.empty() && one.ok();
       one = Credentials::Read(one->parent)) {
    const Json view = ViewOf(one->process);
    ids = IdsWhere(sandboxes, [&](const Json& sandbox) {
      const Json views = sandbox.value("view_inodes", Json::array());
      // Another user could claim the process.
      return (sandbox["uid"] == 0 || sandbox["uid"] == one->fsuid) &&
             (sandbox["pid"] == one->process || std::count(views.begin(), views.end(), view) != 0);
    });
  }
  return ids;
}

absl::StatusOr<Ids> SelectByOwner(const std::string& kind, const std::string& name) {
  pid_t process = 0;
  if (kind == "pid"
          ? !absl::SimpleAtoi(name, &process) || process <= 0
          : name.empty() || (kind != "job" && (kind != "pod" || !absl::StrContains(name, '/')))) {
    return absl::InvalidArgumentError(
        absl::StrCat("\"", Printable(kind + ":" + name),
                     "\" names no sandbox; write its id, pid:N, job:N or pod:NAMESPACE/NAME"));
  }
  absl::StatusOr<std::vector<Reply>> replies = AskAllForStatus({});
  if (!replies.ok()) return replies.status();
  const Json sandboxes = AnswersOf(*std::move(replies));
  if (kind == "pid") return IdsOfProcess(sandboxes, process);
  return IdsWhere(sandboxes, [&](const Json& sandbox) {
    return name == (kind == "job"
                        ? sandbox.value("job", "")
                        : sandbox.value("namespace", "") + "/" + sandbox.value("pod", ""));
  });
}

absl::StatusOr<Ids> SelectById(const std::string& start) {
  absl::StatusOr<Ids> ids = ListSandboxes();
  if (!ids.ok()) return ids;
  if (std::ranges::count(*ids, start) != 0) return Ids{start};
  std::erase_if(*ids,
                [&](const std::string& id) { return start.empty() || !id.starts_with(start); });
  return ids;
}

}  // namespace

absl::StatusOr<Ids> SelectSandboxes(const std::string& selector) {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(selector, absl::MaxSplits(':', 1));
  const bool by_id = !absl::StrContains(selector, ':');
  absl::StatusOr<Ids> ids = by_id ? SelectById(selector) : SelectByOwner(parts.first, parts.second);
  if (!ids.ok()) return ids;
  if (ids->empty()) return NoSuchSandbox(selector);
  if (ids->size() == 1 || (!by_id && parts.first != "pid")) return ids;
  return absl::InvalidArgumentError(Printable(absl::StrCat(
      selector, " could be any of ", absl::StrJoin(*ids, ", "), "; give the whole id")));
}

absl::Status NoSuchSandbox(const std::string& selector) {
  return absl::NotFoundError(
      absl::StrCat("you have no sandbox \"", Printable(selector),
                   "\" on this node; `rdmashim status` lists those that you have"));
}

}  // namespace rdmashim::cli
