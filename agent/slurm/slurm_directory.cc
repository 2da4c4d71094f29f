#include "agent/slurm/slurm_directory.h"

#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/capture.h"
#include "base/status_macros.h"
#include "policy/hosts.h"

namespace rdmashim::agent {
namespace {

using Words = std::vector<std::string>;

// The option of squeue that lists the jobs which each entry names.
constexpr auto kJobFilters =
    std::to_array<std::tuple<const char*, const char*, std::string policy::Identity::*>>({
        {"job", "--jobs=", &policy::Identity::job},
        {"account", "--account=", &policy::Identity::account},
        {"user", "--user=", &policy::Identity::user},
    });

absl::StatusOr<Words> LinesOf(const Words& command) {
  ASSIGN_OR_RETURN(const std::string text, Capture(command, absl::Seconds(7)).Output());
  return absl::StrSplit(text, '\n', absl::SkipWhitespace());
}

// Each node's NodeAddr, by its name in lower case.
using NodeAddresses = std::map<std::string, std::string>;

absl::StatusOr<NodeAddresses> AskForAddresses() {
  ASSIGN_OR_RETURN(const Words lines, LinesOf({"sinfo", "--noheader", "--all", "--local", "--Node",
                                               "--format=%N %o"}));
  NodeAddresses addresses;
  for (const std::string& line : lines) {
    const std::pair<std::string, std::string> fields = absl::StrSplit(line, ' ', absl::SkipEmpty());
    addresses[absl::AsciiStrToLower(fields.first)] = fields.second;
  }
  return addresses;
}

absl::StatusOr<std::set<std::string>> AskForNodes(const Words& filters) {
  std::set<std::string> names;
  for (const std::string& filter : filters) {
    ASSIGN_OR_RETURN(const Words lists,
                     LinesOf({"squeue", "--noheader", "--all", "--local", "--format=%N", filter}));
    for (const std::string& list : lists) {
      for (std::string& name : policy::ExpandHostList(list).value_or(Words()))
        names.insert(std::move(name));
    }
  }
  return names;
}

class SlurmDirectory : public Directory {
 public:
  SlurmDirectory(Loop& loop, int port) : loop_(loop), port_(port) {}

  // Only nodes have addresses here, and their agents tell of those.
  void Start(Listener& /*listener*/) override {}
  [[nodiscard]] bool IsCurrent() const override { return true; }
  void SetNodeAddresses(const std::vector<control::Address>& /*addresses*/) override {}
  void ForgetAllBut(const Words& /*live*/) override {}
  void Forget(const std::string& sandbox) override { jobs_.erase(sandbox); }

  void Admit(const control::Entry& entry, const control::Announcement& announcement,
             Done<Resident> done) override {
    const auto resident = std::make_shared<Resident>(
        Resident{entry.sandbox, control::IdentityOf(entry, entry.sandbox)});
    const auto job = jobs_[entry.sandbox] = std::make_shared<Job>();
    for (const auto& [name, option, field] : kJobFilters) {
      const std::string& value = resident->identity.*field;
      // A job with no such rule still asks whether a rival's peer is of its own.
      if (!value.empty() &&
          (field == &policy::Identity::job || std::ranges::count(announcement.entries, name) != 0))
        job->filters.push_back(option + value);
    }
    const std::string id = announcement.entries.empty() ? "" : entry.owner.value("job", "");
    const auto ask = [id, resident] {
      const Words lines = id.empty() ? Words()
                                     : LinesOf({"squeue", "--noheader", "--all", "--local",
                                                "--format=%A %h", "--jobs=" + id})
                                           .value_or(Words());
      resident->has_whole_node = std::ranges::count(lines, id + " NO") != 0;
    };
    loop_.Offload(ask, [resident, done = std::move(done)] { done(*resident); });
  }

  void Locate(const std::string& local, const control::Address& /*address*/, bool afresh,
              Done<Location> done) override {
    const auto found = jobs_.find(local);
    const std::shared_ptr<Job> job = found == jobs_.end() ? nullptr : found->second;
    if (!job || (job->nodes && !afresh)) {
      return loop_.Post([job, done = std::move(done)] {
        done(Location{.nodes = job ? *job->nodes : std::vector<ClusterNode>()});
      });
    }
    job->waiting.push_back(std::move(done));
    ReadSoon(job);
  }

 private:
  struct Job {
    Words filters;
    std::optional<std::vector<ClusterNode>> nodes;
    std::vector<Done<Location>> waiting;
    bool is_reading = false;
    absl::Time read_at = absl::InfinitePast();
  };

  // A job that tries addresses at random must not flood slurmctld.
  void ReadSoon(const std::shared_ptr<Job>& job) {
    if (job->waiting.empty() || std::exchange(job->is_reading, true)) return;
    loop_.After(std::max(job->read_at + absl::Seconds(1) - loop_.Now(), absl::ZeroDuration()),
                [this, job] { Read(job); });
  }

  void Read(const std::shared_ptr<Job>& job) {
    struct Reading {
      absl::StatusOr<std::set<std::string>> names;
      std::shared_ptr<const NodeAddresses> addresses;
    };
    // A cloud's node gets a new address each time that it boots.
    const bool is_stale = loop_.Now() - addresses_read_at_ > absl::Minutes(1);
    const auto reading =
        std::make_shared<Reading>(Reading{absl::UnknownError(""), is_stale ? nullptr : addresses_});
    const auto ask = [filters = job->filters, reading] {
      reading->names = AskForNodes(filters);
      const auto is_known = [&](const std::string& name) {
        return reading->addresses->contains(name);
      };
      if (!reading->names.ok() ||
          (reading->addresses && std::ranges::all_of(*reading->names, is_known)))
        return;
      absl::StatusOr<NodeAddresses> addresses = AskForAddresses();
      if (addresses.ok()) {
        reading->addresses = std::make_shared<const NodeAddresses>(*std::move(addresses));
      } else {
        reading->names = addresses.status();
      }
    };
    loop_.Offload(ask, [this, job, reading, waiting = std::exchange(job->waiting, {})] {
      job->is_reading = false;
      job->read_at = loop_.Now();
      if (reading->names.ok()) {
        if (std::exchange(addresses_, reading->addresses) != reading->addresses)
          addresses_read_at_ = loop_.Now();
        job->nodes = WithEndpoints(*reading->names);
      }
      for (const Done<Location>& done : waiting)
        reading->names.ok() ? done(Location{.nodes = *job->nodes}) : done(reading->names.status());
      ReadSoon(job);
    });
  }

  [[nodiscard]] std::vector<ClusterNode> WithEndpoints(const std::set<std::string>& names) const {
    std::vector<ClusterNode> nodes;
    for (const std::string& name : names) {
      const auto known = addresses_->find(name);
      const std::string& host = known == addresses_->end() ? name : known->second;
      nodes.push_back(
          {name, absl::StrCat(absl::StrContains(host, ':') ? "[" + host + "]" : host, ":", port_)});
    }
    return nodes;
  }

  Loop& loop_;
  const int port_;
  std::map<std::string, std::shared_ptr<Job>> jobs_;  // by sandbox
  std::shared_ptr<const NodeAddresses> addresses_;
  absl::Time addresses_read_at_ = absl::InfinitePast();
};

}  // namespace

std::unique_ptr<Directory> MakeSlurmDirectory(Loop& loop, int port) {
  return std::make_unique<SlurmDirectory>(loop, port);
}

}  // namespace rdmashim::agent
