#include "audit/logged_needs.h"

#include <climits>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "audit/sorter.h"
#include "base/files.h"
#include "base/status_macros.h"
#include "policy/types.h"

namespace rdmashim::audit {
namespace {

constexpr size_t kKindCount = policy::kTenantKinds.size();
static_assert(std::ranges::equal(
    std::span(Record::kTextNames).subspan(Record::kNamespace, kKindCount), policy::kTenantKinds));

// Three sorts join the records. Their rows are:
//   by sandbox: host, sandbox, tenant, Evidence, and for a summary its container, time, parts, part
//   by job:     job, user, "", a host that it ran on
//               job, user, an address that it had, ""
//               job, user, a peer, "?", and that need's row
//   by tenant:  tenant, Fact, and for kAccepts the word, and for kNeeds the need
enum Evidence : uint8_t {
  kOfSomething,
  kOfAllowed,
  kOfPartialSummary,
  kOfSummarySoFar,
  kOfSummary
};
enum Fact : uint8_t { kSandboxes, kUnsummarized, kUnfinished, kTorn, kScheduled, kAccepts, kNeeds };
enum Mark : uint8_t {
  kSelf = 1,
  kOfJob = 2,
  kProbe = 4,
  kRefused = 8,
  kFirmware = 16,
  kLeftOut = 32,
  kUnlisted = 64
};

// Whether rdma.devx = true lifts this need.
bool IsOfFirmware(const Record& record, const Entry& entry) {
  const policy::Key key = entry.need.key;
  if (entry.list == Entry::List::kPeaks) {
    return std::ranges::any_of(record.entries(), [key](const Entry& other) {
      return other.list == Entry::List::kPeaksByVerbs && other.need.key == key;
    });
  }
  const std::string_view command = record[Record::kCommand];
  if (command == "MLX5_DEVX_UMEM_REG") return policy::RowOf(key).IsLimit();
  return entry.firmware || (command.starts_with("MLX5_DEVX_OBJ_") && key != policy::Key::kDevx &&
                            key != policy::Key::kDevices);
}

// It breaks a fixed rule too, but only until some layer has its key.
bool IsUnknownGpuRequest(const Entry& entry) {
  return entry.need.key == policy::Key::kExtraControls ||
         entry.need.key == policy::Key::kExtraClasses;
}

class NeedSorter {
 public:
  NeedSorter(const LogQuery& query, std::optional<policy::HostNames> hosts)
      : kinds_(query.kinds), hosts_(std::move(hosts)) {}

  void Take(const Record& record) {
    tenant_.Set();
    for (size_t kind = 0; kind < kKindCount; ++kind)
      tenant_.Add(kinds_[kind] ? absl::string_view(record.texts[Record::kNamespace + kind]) : "");
    const bool of_pod = !record[Record::kNamespace].empty();
    const bool of_job = !record[Record::kJob].empty() && !of_pod;
    if (of_job || of_pod) by_tenant_.Add(OfTenant(kScheduled));
    if (of_job) by_job_.Add(OfJob(record).Add("", record[Record::kHost]));
    if (of_job && !record[Record::kSource].empty())
      by_job_.Add(OfJob(record).Add(record[Record::kSource], ""));
    NoteSandbox(record);
    for (const std::string& word : record.accept) by_tenant_.Add(OfTenant(kAccepts).Add(word));
    for (const Entry& entry : record.entries()) TakeEntry(record, entry, of_job);
  }

  absl::Status Visit(NeedVisitor& visitor) {
    RETURN_IF_ERROR(JoinSandboxes());
    RETURN_IF_ERROR(JoinJobs());
    return VisitTenants(visitor);
  }

  LogTotals totals;

 private:
  Row& OfTenant(Fact fact) { return row_.Set().Append(tenant_.text()).Add(fact); }
  Row& OfJob(const Record& record) {
    return job_row_.Set(record[Record::kJob], record[Record::kUser]);
  }

  void NoteSandbox(const Record& record) {
    const bool is_command = record[Record::kEvent].empty();
    const bool allowed = is_command && std::string_view(record[Record::kVerdict]) == "allowed";
    if (is_command) totals.commands += *record[Record::kCount];
    totals.has_allowed_commands |= allowed;
    row_.Set(record[Record::kHost], record[Record::kSandbox]).Append(tenant_.text());
    if (!record.IsSummary()) return by_sandbox_.Add(row_.Add(allowed ? kOfAllowed : kOfSomething));
    const Evidence whole = record.running ? kOfSummarySoFar : kOfSummary;
    by_sandbox_.Add(row_.Add(record.partial ? kOfPartialSummary : whole, record[Record::kContainer],
                             record[Record::kTime], record[Record::kParts].value_or(1),
                             record[Record::kPart].value_or(1)));
  }

  void TakeEntry(const Record& record, const Entry& entry, bool of_job) {
    const policy::Need& need = entry.need;
    const policy::KeyRow& key = policy::RowOf(need.key);
    if (entry.list >= Entry::List::kPeaks && need.value == 0) return;
    if (key.IsFixed() && std::ranges::any_of(record.entries(), IsUnknownGpuRequest)) return;
    const bool refused = std::string_view(record[Record::kVerdict]) == "refused";
    const bool left_out = entry.list == Entry::List::kLeftOut;
    const uint64_t count = record.IsSummary() ? 1 : *record[Record::kCount];
    const unsigned marks = (need.self ? kSelf : 0) | (need.job ? kOfJob : 0) |
                           (need.probe ? kProbe : 0) | (refused ? kRefused : 0) |
                           (IsOfFirmware(record, entry) ? kFirmware : 0) |
                           (left_out ? kLeftOut : 0);
    OfTenant(kNeeds).Add(static_cast<uint64_t>(need.key), entry.value, entry.pci_address,
                         entry.uuid, std::string(need.names),
                         record[record.IsSummary() ? Record::kEvent : Record::kCommand],
                         key.IsFixed() ? absl::string_view(record[Record::kReason]) : "");
    if (!of_job || left_out || need.job || !need.names.empty())
      return by_tenant_.Add(row_.Add(marks), count);
    // The broker had no hosts file to mark the job's peers by, or was of an earlier release.
    if (need.self || (need.key == policy::Key::kSources && !refused))
      by_job_.Add(OfJob(record).Add(entry.value, ""));
    if (need.key != policy::Key::kPeers) return by_tenant_.Add(row_.Add(marks), count);
    by_job_.Add(OfJob(record).Add(entry.value, "?", marks).Append(row_.text()), count);
  }

  absl::Status JoinSandboxes() {
    std::string sandbox;
    std::string summary;
    uint64_t parts_due = 0;
    bool is_known = false;
    bool has_ended = false;
    bool is_known_so_far = false;
    const auto end_summary = [&] {
      if (std::exchange(parts_due, 0) != 0) by_tenant_.Add(OfTenant(kTorn));
    };
    const auto end_sandbox = [&] {
      end_summary();
      summary.clear();
      if (!sandbox.empty() && !is_known) by_tenant_.Add(OfTenant(kUnsummarized));
      if (is_known_so_far && !has_ended) by_tenant_.Add(OfTenant(kUnfinished));
    };
    RETURN_IF_ERROR(by_sandbox_.Drain([&](absl::string_view row, uint64_t /*count*/) {
      RowReader fields(row);
      if (const absl::string_view next = fields.Fields(2 + kKindCount); next != sandbox) {
        end_sandbox();
        sandbox = std::string(next);
        is_known = has_ended = is_known_so_far = false;
        RowReader names(next);
        names.Fields(2);
        tenant_.Set().Append(names.rest());
        by_tenant_.Add(OfTenant(kSandboxes));
      }
      const uint64_t evidence = fields.Number();
      is_known |= evidence == kOfAllowed;
      if (evidence < kOfPartialSummary) return;
      if (const absl::string_view next = RowReader(fields).Fields(3); next != summary) {
        end_summary();
        summary = std::string(next);
        fields.Fields(2);
        parts_due = fields.Number();
        ++totals.summaries;
      }
      if (parts_due == 0) return;
      --parts_due;
      if (parts_due != 0) return;
      is_known |= evidence >= kOfSummarySoFar;
      is_known_so_far |= evidence == kOfSummarySoFar;
      has_ended |= evidence == kOfSummary;
    }));
    end_sandbox();
    return absl::OkStatus();
  }

  absl::Status JoinJobs() {
    std::string job;
    absl::flat_hash_set<std::string> nodes;
    std::string own_address;
    return by_job_.Drain([&](absl::string_view row, uint64_t count) {
      RowReader fields(row);
      if (const absl::string_view next = fields.Fields(2); next != job) {
        job = std::string(next);
        nodes.clear();
        own_address.clear();
      }
      const std::string address(fields.Text());
      const absl::string_view second = fields.Text();
      if (address.empty()) {
        for (std::string& name : NamesOfHost(second)) {
          if (nodes.size() < 2 * policy::kMostHosts) nodes.insert(std::move(name));
        }
      } else if (second.empty()) {
        own_address = address;
      } else {
        const std::string node = hosts_ ? hosts_->NameOf(address) : "";
        uint64_t marks = fields.Number();
        if (address == own_address || (!node.empty() && nodes.contains(node)))
          marks |= kOfJob | (node.empty() ? kUnlisted : 0);
        by_tenant_.Add(row_.Set().Append(fields.rest()).Add(marks), count);
      }
    });
  }

  static void VisitNeed(RowReader fields, uint64_t count, NeedVisitor& visitor) {
    const auto key = static_cast<policy::Key>(fields.Number());
    const std::string value(fields.Text());
    const std::string pci_address(fields.Text());
    const std::string uuid(fields.Text());
    const std::string names(fields.Text());
    LoggedNeed logged;
    logged.command = std::string(fields.Text());
    logged.reason = std::string(fields.Text());
    logged.count = count;
    const uint64_t marks = fields.Number();
    const auto has = [marks](Mark mark) { return (marks & mark) != 0; };
    policy::Need& need = logged.need = {.key = key};
    if (!has(kLeftOut)) policy::TypeOf(key).parse(value, need);
    if (key == policy::Key::kGpuDevices) need.device = uuid;
    need.pci_address = pci_address;
    need.names = names;
    need.self = has(kSelf);
    need.job = has(kOfJob);
    need.probe = has(kProbe);
    logged.refused = has(kRefused);
    logged.firmware = has(kFirmware);
    logged.left_out = has(kLeftOut);
    logged.unlisted = has(kUnlisted);
    visitor.Add(logged);
  }

  absl::Status VisitTenants(NeedVisitor& visitor) {
    std::string names;
    Tenant tenant;
    bool has_begun = false;
    absl::Status status;
    const auto begin = [&] {
      if (!std::exchange(has_begun, true) && status.ok()) status = visitor.Begin(tenant);
      return status.ok();
    };
    RETURN_IF_ERROR(by_tenant_.Drain([&](absl::string_view row, uint64_t count) {
      RowReader fields(row);
      if (const absl::string_view next = fields.Fields(kKindCount); next != names) {
        if (!names.empty() && begin()) visitor.End();
        names = std::string(next);
        tenant = {};
        has_begun = false;
        RowReader each(next);
        for (std::string& name : tenant.names) name = std::string(each.Text());
      }
      constexpr size_t kMostAccepted = 1000;  // more than a policy may have
      const uint64_t fact = fields.Number();
      if (fact == kSandboxes) tenant.sandboxes = count;
      if (fact == kUnsummarized) tenant.unsummarized = count;
      if (fact == kUnfinished) tenant.unfinished = count;
      if (fact == kTorn) tenant.torn_summaries = count;
      if (fact == kScheduled) tenant.scheduled = true;
      if (fact == kAccepts && tenant.accept.size() < kMostAccepted)
        tenant.accept.emplace(fields.Text());
      if (fact == kNeeds && begin()) VisitNeed(fields, count, visitor);
    }));
    if (!names.empty() && begin()) visitor.End();
    return status;
  }

  const TenantKinds kinds_;
  const std::optional<policy::HostNames> hosts_;
  Sorter by_sandbox_;
  Sorter by_job_;
  Sorter by_tenant_;
  Row tenant_;
  Row row_;
  Row job_row_;
};

}  // namespace

absl::StatusOr<std::optional<policy::HostNames>> ReadHostsIfAny(const std::string& path) {
  if (!Exists(path)) return std::optional<policy::HostNames>();
  ASSIGN_OR_RETURN(policy::HostNames hosts, policy::HostNames::Read(path));
  return std::optional(std::move(hosts));
}

std::array<std::string, 2> NamesOfHost(absl::string_view host) {
  return {absl::AsciiStrToLower(host), absl::AsciiStrToLower(host.substr(0, host.find('.')))};
}

std::string UnsummarizedText(uint64_t unsummarized, uint64_t sandboxes) {
  return absl::StrCat(unsummarized, " of ", sandboxes,
                      " sandboxes have no whole summary, and may need more; for those that still "
                      "run, `rdmashim apply --all` writes one");
}

std::string UnfinishedText(uint64_t unfinished, uint64_t sandboxes) {
  return absl::StrCat(unfinished, " of ", sandboxes,
                      " sandboxes were summarized while they ran, and may have needed more since; "
                      "for those that still run, `rdmashim apply --all` brings that up to date");
}

std::string TornSummariesText(uint64_t summaries) {
  return absl::StrCat(
      summaries,
      " summaries lack a part; give the rotated logs too, and see that syslog drops "
      "no message");
}

std::string LeftOutText(const std::string& key) {
  return absl::StrCat("a sandbox needed more under ", key,
                      " than its summary has room for; widen that key by hand, or leave it out");
}

bool CanNameFile(const std::string& name) {
  return name.size() + strlen(".toml") <= NAME_MAX &&
         !absl::IsInvalidArgument(policy::CheckHasFile("user/" + name));
}

absl::StatusOr<LogTotals> VisitLoggedNeeds(const LogQuery& query, NeedVisitor& visitor) {
  ASSIGN_OR_RETURN(std::optional<policy::HostNames> hosts, ReadHostsIfAny(query.hosts));
  NeedSorter sorter(query, std::move(hosts));
  ASSIGN_OR_RETURN(sorter.totals.reading, ReadLogs(query.logs, [&](const Record& record) {
                     sorter.Take(record);
                     return true;
                   }));
  RETURN_IF_ERROR(sorter.Visit(visitor));
  return std::move(sorter.totals);
}

}  // namespace rdmashim::audit
