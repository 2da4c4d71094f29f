#include "tenancy/gid_choice.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "policy/values.h"
#include "tenancy/addresses.h"

namespace rdmashim::tenancy {
namespace {

using Candidates = std::vector<std::pair<unsigned, verbs::Gid>>;

std::string ListOfGids(const Candidates& gids) {
  constexpr size_t kMostListed = 8;
  const size_t listed = std::min(gids.size(), kMostListed);
  const auto add = [](std::string* out, const auto& one) {
    *out += policy::FormatAddress(one.second);
  };
  return absl::StrJoin(std::span(gids).first(listed), ", ", add) +
         (listed == gids.size() ? "" : absl::StrCat(" and ", gids.size() - listed, " more"));
}

// Unless that would leave none.
void Prefer(Candidates& candidates, absl::FunctionRef<bool(const verbs::Gid&)> test) {
  const auto passes = [&](const auto& one) { return test(one.second); };
  if (std::ranges::any_of(candidates, passes)) std::erase_if(candidates, std::not_fn(passes));
}

}  // namespace

absl::StatusOr<ChosenGid> GidChooser::On(const host::RdmaDevice& device, unsigned port_number,
                                         const verbs::Gid& earlier) const {
  const host::Port port(device, port_number);
  Candidates usable;
  std::set<verbs::Gid> seen;
  for (const auto& [index, gid] : port.IndexedGids()) {
    if (!port.IsRoceV1(index) && may_use(gid) && seen.insert(gid).second)
      usable.emplace_back(index, gid);
  }
  Candidates fitting = usable;
  std::erase_if(fitting, [&](const auto& one) {
    return (setting.self && verbs::IsLinkLocal(one.second)) ||
           (!setting.addresses.contains(one.second) &&
            (!setting.self || !setting.addresses.empty()));
  });
  if (setting.self) {
    Addresses addresses;
    const std::set<verbs::Gid>& own = addresses.Network();
    const auto is_own = [&](const verbs::Gid& gid) { return own.contains(gid); };
    Prefer(fitting, is_own);
    if (!is_container && !fitting.empty() && !is_own(fitting[0].second)) fitting.clear();
  }
  Prefer(fitting, [&](const verbs::Gid& gid) { return gid == earlier; });
  if (setting.self) Prefer(fitting, verbs::IsIpv4);
  if (fitting.size() == 1)
    return ChosenGid{fitting[0].first, fitting[0].second, port.NetdevAt(fitting[0].first)};

  const std::string where = absl::StrCat(" of port ", port_number, " of ", device.name);
  if (!fitting.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("several GIDs", where, " fit rdma.set.gid: ", ListOfGids(fitting)));
  }
  return absl::NotFoundError(absl::StrCat("no GID", where, " fits rdma.set.gid, and ",
                                          usable.empty()
                                              ? "it has no RoCE v2 GID that the job may use"
                                              : "it has " + ListOfGids(usable)));
}

std::vector<PortChoice> ChooseGids(const policy::Policy& policy,
                                   const std::vector<host::RdmaDevice>& devices,
                                   bool is_container) {
  Addresses addresses;
  const auto may_use = [&](const verbs::Gid& gid) {
    return policy.Allows({.key = policy::Key::kSources, .address = gid}) &&
           !(is_container && addresses.IsForeign(gid, std::nullopt));
  };
  const GidChooser chooser = {policy[policy::Key::kSetGid], may_use, is_container};
  std::vector<PortChoice> choices;
  for (const host::RdmaDevice& device : devices) {
    for (const host::Port& port : host::Port::AllOf(device)) {
      if (IsRoce(device, port.number()))
        choices.push_back({device, port.number(), chooser.On(device, port.number())});
    }
  }
  return choices;
}

std::string RemedyForChoice(const absl::Status& status) {
  return absl::IsNotFound(status) ? "give the port an address that fits, or change rdma.set.gid"
                                  : "make rdma.set.gid a prefix that only one of them is in";
}

bool IsRoce(const host::RdmaDevice& device, unsigned port) {
  return !device.iwarp &&
         ReadAttribute(absl::StrCat(device.folder, "/ports/", port, "/link_layer")) == "Ethernet";
}

}  // namespace rdmashim::tenancy
