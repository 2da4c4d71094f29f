#include "agent/leases/claims.h"

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/printable.h"

namespace rdmashim::agent {
namespace {

using control::Address;
using nlohmann::json;

// It does not name the holder, as a tenant reads it.
absl::Status Taken(const Address& address) {
  return absl::AlreadyExistsError(absl::StrCat(
      "another pod or a node has the address ", address.Text(),
      "; give this pod one of its own, and check that the network's IPAM gives none out twice"));
}

}  // namespace

void Claims::SetActive(bool is_active) {
  is_active_ = is_active;
  for (auto& [address, slot] : slots_) {
    if (!is_active && slot.claim) Drop(address);
  }
  if (is_active && !own_) {
    own_.emplace(
        loop_, api_, paths_.Selected(OnNode(node_.name)),
        [this](const Address& address, const Record* /*before*/, const Record* now) {
          // Kubernetes may have deleted it with the Node, which then comes back with another uid.
          if (now == nullptr && Wanted(address)) node_.uid.clear();
          Review(address);
        },
        [this] { ReviewAll(); });
  }
  ReviewAll();
}

void Claims::SetShared(const std::vector<Address>& addresses) {
  shared_.emplace(addresses.begin(), addresses.end());
  ReviewAll();
}

void Claims::SpareOnly(std::set<std::string> sandboxes) {
  for (const std::string& sandbox : std::exchange(reported_, {})) sandboxes.erase(sandbox);
  spared_ = std::move(sandboxes);
  ReviewAll();
}

void Claims::Claim(const Record& record, Callback done) {
  const std::optional<Record> earlier = Wanted(record.address);
  if (earlier && (!earlier->pod || earlier->pod->sandbox != record.pod->sandbox))
    return loop_.Post([done = std::move(done), taken = Taken(record.address)] { done(taken); });
  Slot& slot = slots_[record.address];
  slot.waiting.push_back(std::move(done));
  if (slot.claim == record && slot.is_held) return Answer(slot, absl::OkStatus());
  slot.claim = record;
  slot.is_held = false;
  Wake(record.address);
}

void Claims::KeepOnly(const std::string& sandbox, const std::vector<Address>& addresses) {
  const auto is_dropped = [&](const Record& record) {
    return record.pod && record.pod->sandbox == sandbox &&
           std::ranges::count(addresses, record.address) == 0;
  };
  spared_ ? void(spared_->erase(sandbox)) : void(reported_.insert(sandbox));
  for (const auto& [address, slot] : slots_) {
    if (slot.claim && is_dropped(*slot.claim)) Drop(address);
  }
  if (!own_) return;
  for (const auto& [address, record] : own_->items()) {
    if (is_dropped(record)) Wake(address);
  }
}

void Claims::Drop(const Address& address) {
  Slot& slot = slots_.at(address);
  slot.claim.reset();
  slot.is_held = false;
  Answer(slot, absl::CancelledError("the pod no longer claims the address " + address.Text()));
  Wake(address);
}

void Claims::Evict(const Address& address) {
  slots_[address].is_suspect = true;
  Wake(address);
}

std::optional<Record> Claims::Wanted(const Address& address) const {
  if (!is_active_) return std::nullopt;
  const auto slot = slots_.find(address);
  std::optional<Record> record = slot == slots_.end() ? std::nullopt : slot->second.claim;
  if (!record && shared_ && shared_->contains(address)) record = {address};
  if (record) record->nodes = {node_};
  return record;
}

// Whether one of this node's records that is not wanted may yet turn out to be.
bool Claims::IsSpared(const Record& record) const {
  if (!is_active_ || record.is_withdrawn) return false;
  if (!record.pod) return !shared_;
  const std::string& sandbox = record.pod->sandbox;
  return spared_ ? spared_->contains(sandbox) : !reported_.contains(sandbox);
}

// As far as the watch has shown.
bool Claims::IsInOrder(const Address& address) const {
  const Record* const record = own_->Find(address);
  const std::optional<Record> wanted = Wanted(address);
  if (!wanted) return record == nullptr || !record->IsOn(node_.name) || IsSpared(*record);
  if (record == nullptr || wanted->pod) return record != nullptr && *record == *wanted;
  return record->IsShared() && std::ranges::count(record->nodes, node_) != 0;
}

void Claims::Review(const Address& address) {
  if (!IsInOrder(address)) Wake(address);
  RestIfDone();
}

void Claims::ReviewAll() {
  if (!own_) return;
  std::set<Address> all = shared_.value_or(std::set<Address>());
  for (const auto& [address, slot] : slots_) all.insert(address);
  for (const auto& [address, record] : own_->items()) all.insert(address);
  for (const Address& address : all) Review(address);
  RestIfDone();
}

void Claims::RestIfDone() {
  if (is_active_) return;
  loop_.Post(lifetime_.Guard([this] {
    if (!is_active_ && own_ && own_->state() == Reflector::State::kCurrent &&
        own_->items().empty() && slots_.empty())
      own_.reset();
  }));
}

void Claims::Wake(const Address& address) {
  Slot& slot = slots_[address];
  slot.is_stale = true;
  if (!std::exchange(slot.is_busy, true))
    loop_.Post(lifetime_.Guard([this, address] { Read(address); }));
}

// The address is read again afterwards.
void Claims::FindNode(const Address& waiting) {
  awaiting_node_.push_back(waiting);
  if (awaiting_node_.size() > 1) return;
  api_.Call("GET", "/api/v1/nodes/" + node_.name, {},
            lifetime_.Guard([this](const absl::StatusOr<json>& node) {
              if (node.ok()) node_.uid = TextAt(*node, {"metadata", "uid"});
              const absl::Status failure = absl::UnavailableError(
                  absl::StrCat("cannot read the node ", node_.name, ": ", node.status().message()));
              for (const Address& address : std::exchange(awaiting_node_, {}))
                node_.uid.empty() ? Settle(address, failure) : Read(address);
            }));
}

void Claims::Read(const Address& address) {
  if (node_.uid.empty()) return FindNode(address);
  Slot& slot = slots_.at(address);
  slot.is_stale = false;
  // Most addresses are free, and then the claim is the only call.
  const bool seems_free = slot.writes == 0 && own_ && own_->Find(address) == nullptr;
  if (seems_free && Wanted(address)) return Decide(address, absl::NotFoundError(""));
  api_.Call("GET", paths_.Of(address), {},
            lifetime_.Guard([this, address](const auto& lease) { Decide(address, lease); }));
}

// Each way through this ends in Settle, or comes here again.
void Claims::Decide(const Address& address, const absl::StatusOr<json>& lease) {
  if (node_.uid.empty()) return FindNode(address);
  const std::optional<Record> wanted = Wanted(address);
  if (absl::IsNotFound(lease.status()))
    return wanted ? Write(address, "POST", wanted->Lease()) : Settle(address, absl::OkStatus());
  if (!lease.ok()) return Settle(address, lease.status());
  const std::optional<Record> record = Record::Of(*lease);
  if (!record) return Settle(address, absl::UnavailableError("the answer is no Lease"));
  const Found found = {*record,
                       {{"uid", TextAt(*lease, {"metadata", "uid"})},
                        {"resourceVersion", TextAt(*lease, {"metadata", "resourceVersion"})}}};
  wanted ? Take(*wanted, found) : Release(found);
}

void Claims::Take(Record wanted, const Found& found) {
  const Record& record = found.record;
  if (record.is_withdrawn) {
    if (HasWaited(found)) Replace(found, wanted);
    return;
  }
  if (!wanted.pod && record.IsShared()) {
    wanted.nodes = record.nodes;
    if (!record.IsOn(node_.name)) wanted.nodes.push_back(node_);
    *std::ranges::find(wanted.nodes, node_.name, &RecordedNode::name) = node_;
    if (wanted.nodes.size() > kMostNodesAtAnAddress) {
      return Settle(record.address,
                    absl::ResourceExhaustedError(absl::StrCat(
                        kMostNodesAtAnAddress, " other nodes have it; give each node its own")));
    }
  } else if (!wanted.pod || !record.pod || record.pod->sandbox != wanted.pod->sandbox ||
             record.pod_uid != wanted.pod_uid) {
    // This node knows its own, and a pod has one sandbox at a time.
    const bool has_ended =
        (record.nodes.size() == 1 && record.IsOn(node_.name) && !IsSpared(record)) ||
        (record.pod && record.pod_uid == wanted.pod_uid);
    return has_ended ? Withdraw(found) : WithdrawIfDead(found);
  }
  record == wanted ? Settle(record.address, absl::OkStatus()) : Replace(found, wanted);
}

void Claims::Release(const Found& found) {
  Record record = found.record;
  const bool is_suspect = std::exchange(slots_.at(record.address).is_suspect, false);
  if (is_suspect && !record.is_withdrawn) return WithdrawIfDead(found);
  if (!record.IsOn(node_.name) || IsSpared(record)) return Settle(record.address, absl::OkStatus());
  if (record.is_withdrawn) {
    if (HasWaited(found)) Delete(found);
    return;
  }
  std::erase_if(record.nodes, [&](const RecordedNode& node) { return node.name == node_.name; });
  record.nodes.empty() ? Withdraw(found) : Replace(found, record);
}

void Claims::WithdrawIfDead(const Found& found) {
  if (!found.record.pod && found.record.nodes.empty()) return Withdraw(found);
  const auto answered = [this, found](const absl::StatusOr<bool>& lives) {
    const Address& address = found.record.address;
    if (!lives.ok()) return Settle(address, lives.status());
    if (!*lives) return node_.uid.empty() ? FindNode(address) : Withdraw(found);
    Settle(address, Wanted(address) ? Taken(address) : absl::OkStatus());
  };
  AskIfHolderLives(api_, found.record, lifetime_.Guard(answered));
}

// A pod's loses the labels by which others follow it, so they see it go. Nobody follows a node's.
void Claims::Withdraw(const Found& found) {
  const Address& address = found.record.address;
  if (found.record.IsShared()) return Delete(found);
  Replace(found, {.address = address, .nodes = {node_}, .is_withdrawn = true});
}

void Claims::Delete(const Found& found) {
  Write(found.record.address, "DELETE", {{"preconditions", found.preconditions}});
}

// If not, the Lease is read again when it has. No other node's clock is trusted.
bool Claims::HasWaited(const Found& found) {
  const Address address = found.record.address;
  Slot& slot = slots_.at(address);
  const std::string version = found.preconditions.dump();
  if (std::exchange(slot.withdrawn_version, version) != version) slot.withdrawn_at = loop_.Now();
  const absl::Duration left = slot.withdrawn_at + kWithdrawnTime - loop_.Now();
  if (left <= absl::ZeroDuration()) return true;
  loop_.After(left, lifetime_.Guard([this, address] { Read(address); }));
  return false;
}

// Without the uid, this would make the Lease anew if it had been deleted.
void Claims::Replace(const Found& found, const Record& record) {
  json lease = record.Lease();
  lease["metadata"].update(found.preconditions);
  Write(record.address, "PUT", std::move(lease));
}

void Claims::Write(const Address& address, const std::string& method, json body) {
  constexpr int kMostWritesInARow = 8;
  if (++slots_.at(address).writes > kMostWritesInARow)
    return Settle(address, absl::UnavailableError("others keep changing its Lease"));
  const auto written = [this, address, method](const absl::StatusOr<json>& lease) {
    const absl::Status& status = lease.status();
    if (absl::IsAborted(status) || absl::IsAlreadyExists(status)) return Read(address);
    if (method == "POST" && !status.ok()) return Settle(address, status);
    Decide(address, method == "DELETE" && status.ok() ? absl::NotFoundError("") : lease);
  };
  api_.Call(method, method == "POST" ? paths_.All() : paths_.Of(address), std::move(body),
            lifetime_.Guard(written));
}

void Claims::Answer(Slot& slot, const absl::Status& status) {
  for (Callback& done : std::exchange(slot.waiting, {}))
    loop_.Post([done = std::move(done), status] { done(status); });
}

void Claims::Settle(const Address& address, const absl::Status& status) {
  Slot& slot = slots_.at(address);
  if (!status.ok() && slot.failures == 0 && slot.waiting.empty()) {
    Log(LogLevel::kWarn, Printable(absl::StrCat("cannot keep the Lease of ", address.Text(), ": ",
                                                status.message())));
  }
  Answer(slot, status);
  slot.is_held = status.ok() && slot.claim;
  slot.is_busy = false;
  slot.writes = 0;
  if (absl::IsAlreadyExists(status) && slot.claim) {
    slot.claim.reset();
    if (Wanted(address)) return Wake(address);
  } else if (!status.ok()) {
    return loop_.After(BackOff(slot.failures++, status), lifetime_.Guard([this, address] {
      const auto again = slots_.find(address);
      if (again != slots_.end() && again->second.failures != 0) Wake(address);
    }));
  }
  slot.failures = 0;
  if (status.ok() && slot.is_stale && own_ && !IsInOrder(address)) return Wake(address);
  if (!slot.claim) slots_.erase(address);
  RestIfDone();
}

}  // namespace rdmashim::agent
