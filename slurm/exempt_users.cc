#include "slurm/exempt_users.h"

#include <algorithm>

#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/exec.h"
#include "base/files.h"
#include "base/path.h"
#include "base/printable.h"
#include "base/site_file.h"

namespace rdmashim::slurm {
namespace {

using UserRanges = std::vector<confine::UserRange>;

using Fields = std::vector<std::string>;

constexpr size_t kShellField = 6;

// The uid and the fields of each well-formed line of a text like /etc/passwd.
std::vector<std::pair<uid_t, Fields>> Accounts(const std::string& text) {
  std::vector<std::pair<uid_t, Fields>> accounts;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const Fields fields = absl::StrSplit(line, ':');
    if (uid_t user = 0; fields.size() > kShellField && absl::SimpleAtoi(fields[2], &user))
      accounts.emplace_back(user, fields);
  }
  return accounts;
}

// A system account has a low uid and no shell. Old directory services give people low uids too.
UserRanges SystemAccounts(const std::string& path) {
  constexpr uid_t kFirstPerson = 1000;
  UserRanges system;
  for (const auto& [user, fields] : Accounts(ReadWholeFile(path).value_or(""))) {
    const std::string shell = BaseName(fields[kShellField]);
    if (user < kFirstPerson && (shell == "nologin" || shell == "false"))
      system.push_back({user, user});
  }
  return system;
}

// This program is linked statically, and so cannot load the modules that nsswitch.conf names.
std::string LookUp(const char* database, const std::string& name) {
  return OutputOf({"getent", "--", database, name});
}

absl::StatusOr<UserRanges> UsersNamed(const std::string& word) {
  const size_t dash = word.find('-');
  if (confine::UserRange range{}; absl::SimpleAtoi(word.substr(0, dash), &range.first) &&
                                  absl::SimpleAtoi(word.substr(dash + 1), &range.last) &&
                                  range.first <= range.last) {
    return UserRanges{range};
  }
  const bool is_group = word.starts_with('@');
  Fields names = {word};
  if (is_group) {
    const std::string group = LookUp("group", word.substr(1));
    names = absl::StrSplit(group.substr(group.rfind(':') + 1), absl::ByAnyChar(",\n"),
                           absl::SkipEmpty());
  }
  UserRanges users;
  for (const std::string& name : names) {
    for (const auto& [user, fields] : Accounts(LookUp("passwd", name)))
      users.push_back({user, user});
  }
  if (!users.empty()) return users;
  return absl::NotFoundError(is_group ? "is no group that lists members on this node"
                                      : "is no user on this node");
}

}  // namespace

ExemptUsers ExemptUsers::Read(const std::string& passwd, const std::string& list) {
  ExemptUsers exempt = {SystemAccounts(passwd), absl::OkStatus()};
  const absl::StatusOr<std::string> text = Exists(list) ? ReadSiteFile(list) : std::string();
  if (!text.ok()) return {exempt.ranges, text.status()};
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(absl::StripPrefix(*text, "\ufeff"), '\n')) {
    ++number;
    for (const absl::string_view word : absl::StrSplit(
             line.substr(0, line.find('#')), absl::ByAnyChar(" \t\r"), absl::SkipEmpty())) {
      const absl::StatusOr<UserRanges> users = UsersNamed(std::string(word));
      const std::string place =
          absl::StrCat(list, ":", number, ": ", Printable(std::string(word)), " ");
      if (!users.ok()) {
        exempt.status.Update(absl::InvalidArgumentError(absl::StrCat(
            place, users.status().message(), "; write a user, an @group, a uid or FIRST-LAST")));
      } else if (exempt.ranges.size() + users->size() > kMostRanges) {
        exempt.status.Update(absl::InvalidArgumentError(absl::StrCat(
            place, "makes more than ", kMostRanges, " exempt users; write uids as FIRST-LAST")));
      } else {
        exempt.ranges.insert(exempt.ranges.end(), users->begin(), users->end());
      }
    }
  }
  return exempt;
}

bool ExemptUsers::Has(uid_t user) const {
  return user == 0 || std::ranges::any_of(ranges, [user](const confine::UserRange& range) {
           return range.first <= user && user <= range.last;
         });
}

}  // namespace rdmashim::slurm
