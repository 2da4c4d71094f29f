// Peers::Connect: from a path and a QP number to its far end's owner, and the holds.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "broker/peers/peers.h"
#include "control/client.h"

namespace rdmashim::broker {

class Peers::Connector {
 public:
  Connector(Peers& peers, const Connecting& given) : peers_(peers), given_(given) {}

  FarEnd Run(policy::Needs& needs) && {
    const bool has_source = FindAim();
    Judge();
    // Such a command must not come between others and their holds, even for a moment.
    if (IsRefusedWhoeverIsThere()) return std::move(far_);
    if (!has_source) {
      needs.Fail(-ENODATA);  // as the kernel does for an empty slot of the GID table
      return std::move(far_);
    }
    if (const absl::Status status =
            guards_ ? peers_.ConfirmSource(far_.aim.source) : absl::OkStatus();
        !status.ok()) {
      needs.Add(policy::Violation{
          ETIMEDOUT, absl::StrCat("the pod's address ", far_.aim.source.Text(),
                                  " is not yet known to be its own, as ", status.message())});
      return std::move(far_);
    }
    const bool needs_owner = refusing_ != 0;
    rests_on_owner_ = IsRefused();
    if (needs_owner || given_.marks_self) {
      const absl::Status status = FindOwner(needs_owner);
      if (!status.ok() && IsRefused()) AddUnanswered(given_.layers, PeerNeed(), status, needs);
    }
    if (!guards_ || IsRefused()) return std::move(far_);
    const absl::StatusOr<Obstacle> obstacle = TakeHolds();
    if (!obstacle.ok()) {
      needs.Add(policy::Violation{
          EIO, absl::StrCat(
                   "the connection cannot be kept from other jobs: ", obstacle.status().message(),
                   "; make that folder writable, with room in it")});
    } else if (*obstacle) {
      needs.Add(**obstacle);
    }
    return std::move(far_);
  }

 private:
  using Search = LocalQps::Search;
  using Obstacle = std::optional<policy::Need>;  // of a fixed rule

  // Returns false if the source cannot be read, and so could not be held.
  bool FindAim() {
    const verbs::Path& path = far_.path = given_.path;
    const unsigned index = path.is_global ? path.sgid_index : 0;
    const host::Port port(given_.device, path.port);
    std::optional<verbs::Gid> gid = given_.source ? given_.source : port.GidAt(index);
    if (path.is_global) far_.source_gid = gid.value_or(verbs::Gid{});
    const host::RdmaDevice& device = given_.device;
    if (gid) device_ = peers_.local_qps_.IndexOf(device);
    is_infiniband_ = port.IsInfiniBand();
    // What is not known yet cannot be read under the old name of a device that has been renamed.
    if (!device_ || is_infiniband_ != port.MayBeInfiniBand()) {
      const host::RdmaDevice present = host::AsNamedNow(device);
      if (!gid) gid = host::Port(present, path.port).GidAt(index);
      device_ = peers_.local_qps_.IndexOf(present);
      is_infiniband_ = host::Port(present, path.port).IsInfiniBand();
    }
    far_.aim = {{gid.value_or(verbs::Gid{})}, {path.dgid}, given_.peer_qp};
    if (!is_infiniband_ || (gid && path.is_global && !verbs::SameSubnet(*gid, path.dgid)))
      return gid || !guards_;
    const MutexLock lock(peers_.mutex_);
    for (const auto age : {tenancy::Addresses::kRecent, tenancy::Addresses::kFresh}) {
      for (const auto& [address, local] : peers_.addresses_.OfPorts(age)) {
        if (local.source.lid == 0 || local.device.inode != device.inode || local.port != path.port)
          continue;
        far_.aim.source = local.source;
        far_.aim.peer = tenancy::AsPeer({local.source.gid, path.dlid});
        far_.aim.peer.lid &= local.lid_mask;  // a subnet has one LMC
        return true;
      }
    }
    far_.aim.peer = {{}, path.dlid};
    return true;  // a port without a LID sends nothing
  }

  [[nodiscard]] policy::Need PeerNeed() const {
    policy::Need need = {.key = policy::Key::kPeers};
    if (far_.aim.peer.lid == 0) need.address = far_.aim.peer.gid;
    if (far_.aim.peer.lid != 0) need.value = given_.path.dlid;
    if (far_.names) need.names = *far_.names;
    need.self = policy::HasName(need.names, policy::kSelfPeers) && is_local_;
    return need;
  }
  // Whenever more is known of the peer.
  void Judge() { refusing_ = given_.layers.Refusing(PeerNeed()) & given_.judging; }
  [[nodiscard]] bool IsRefused() const { return given_.layers.AnyEnforces(refusing_); }

  [[nodiscard]] bool IsRefusedWhoeverIsThere() const {
    const std::optional<verbs::Gid>& source = far_.source_gid;
    const policy::Need of_source = {.key = policy::Key::kSources, .address = source};
    if (source && (given_.layers.AnyEnforces(given_.layers.Refusing(of_source) & given_.judging) ||
                   (guards_ && given_.has_own_sources && peers_.IsForeign(*source))))
      return true;
    policy::LayerSet by_address = refusing_;
    for (size_t i = 0; by_address != 0 && i < given_.layers.all().size(); ++i) {
      const policy::Value& peers = given_.layers.all()[i].policy[policy::Key::kPeers];
      if (peers.self || std::ranges::any_of(peers.entries, policy::NamesOwners))
        by_address &= ~(1U << i);
    }
    return given_.layers.AnyEnforces(by_address);
  }

  // The QP's own number, if the kernel bears it out. A false one would evict an honest job's QP.
  const std::optional<uint32_t>& OwnNumber() {
    if (std::exchange(has_checked_number_, true) || !given_.number || !device_) return own_number_;
    if (given_.firmware_has_said ||
        peers_.local_qps_.IsOwn({*device_, given_.path.port, *given_.number}, Search::kAllQps))
      own_number_ = given_.number;
    return own_number_;
  }

  [[nodiscard]] Holds::Claimant Claimant() const {
    return {is_infiniband_ ? std::nullopt : device_, given_.number, given_.unlisted_program};
  }

  absl::Status FindOwner(bool is_needed) {
    const bool names_owners = is_needed && given_.names_owners;
    const bool asks_agent = names_owners && peers_.HasAgent();
    AgentLink::AtAddress known;
    if (asks_agent) known = peers_.agent_.At(far_.aim.peer);
    far_.asked_at = known.updates;
    if (known.sole && far_.aim.peer != tenancy::AsPeer(far_.aim.source)) {
      Take(std::move(known.sole->sandbox), std::move(known.sole->names));
      return absl::OkStatus();
    }
    FindLocalOwner(is_needed, is_needed && !asks_agent);
    if (!names_owners || (refusing_ == 0 && (is_own_sandbox_ || !asks_agent)))
      return absl::OkStatus();
    if (asks_agent) return Declare(known.has_named);
    if (!peers_.setup_.is_pod) return absl::OkStatus();
    return absl::NotFoundError(
        "this node has no rdmashim-agent to say whose it is; install rdmashim with its Helm chart");
  }

  void FindLocalOwner(bool is_needed, bool is_last_resort) {
    using tenancy::Addresses;
    const bool is_likely = is_last_resort || far_.aim.peer == tenancy::AsPeer(far_.aim.source);
    // The agent knows this node's addresses too, so one that is missed here costs only a question.
    if (is_needed && !is_likely && peers_.HasAgent() &&
        !peers_.FindLocal(far_.aim.peer, Addresses::kStale))
      return;
    std::optional<tenancy::LocalAddress> local =
        peers_.FindLocal(far_.aim.peer, Addresses::kRecent);
    if (!local && is_likely) local = peers_.FindLocal(far_.aim.peer, Addresses::kFresh);
    if (!local) return;
    // A LID belongs to no namespace, and looking for its prefix among the GIDs reads every port.
    is_local_ = far_.aim.peer.lid != 0 || !peers_.IsForeign(far_.aim.peer.gid);
    const LocalQps::Place qp = {local->device_index, local->port, given_.peer_qp};
    std::optional<tenancy::Creator> creator =
        peers_.local_qps_.CreatorOf(qp, is_needed ? Search::kAllQps : Search::kByPort);
    if (!creator && is_last_resort) creator = AskSiblings(qp);
    far_.names = peers_.NamesOf(creator.value_or(tenancy::Creator()));
    is_own_sandbox_ =
        !far_.names->empty() && (creator->sandbox.empty() || creator->sandbox == peers_.sandbox_);
    Judge();
  }

  // The owner's other sandboxes know their DEVX QPs, and those whose creators have all exited.
  std::optional<tenancy::Creator> AskSiblings(LocalQps::Place qp) {
    const policy::Identity& own = peers_.setup_.identity;
    const bool is_voluntary = peers_.setup_.kind == tenancy::HoldStore::Kind::kVoluntary;
    std::vector<control::Entry> siblings =
        control::ListSandboxes(is_voluntary ? control::Listing::kAll : control::Listing::kImposed)
            .value_or(std::vector<control::Entry>());
    std::erase_if(siblings, [&](const control::Entry& one) {
      const policy::Identity theirs =
          one.imposed ? control::IdentityOf(one, one.sandbox) : tenancy::IdentityOfUser(one.uid);
      return one.sandbox == peers_.sandbox_ || theirs.owner != own.owner;
    });
    if (siblings.empty()) return std::nullopt;
    const auto sandbox = tenancy::AskWhoHas(std::move(siblings), {qp.device, qp.number});
    if (!sandbox) return std::nullopt;
    return tenancy::Creator{own, is_voluntary ? "" : *sandbox};
  }

  void Take(std::string sandbox, std::string names) {
    far_.sandbox = std::move(sandbox);
    far_.names = std::move(names);
    Judge();
  }

  [[nodiscard]] const Advances::Ticket* OwnTicket() const {
    const Advances::Ticket* ticket = given_.in_context.ticket;
    const bool fits = ticket != nullptr && ticket->number == given_.number &&
                      ticket->aim.HasAddressesOf(far_.aim);
    return fits ? ticket : nullptr;
  }

  // The far QP has declared for this one already, or each has been declared in advance to the
  // other's sandbox. Either has done all that a declaration does. A shim that has lied about this
  // QP's number has only left its own QP unguarded.
  bool TakeUp(tenancy::Holder&& reservation) {
    const Advances::Ticket* ticket = OwnTicket();
    const bool is_for_this_qp =
        reservation.qp != tenancy::Holder::kAnyQp ||
        (ticket != nullptr && peers_.advances_.IsReservedFor(*ticket, reservation.peer_sandbox));
    if (reservation.names.empty() || !is_for_this_qp ||
        tenancy::BootNanoseconds() - reservation.second * 1'000'000'000 >
            tenancy::kReservationIsNewsNs)
      return false;
    auto latest = peers_.agent_.NamesOf({far_.aim.peer, reservation.peer_sandbox}, 0);
    Take(std::move(reservation.peer_sandbox), std::move(latest ? *latest : reservation.names));
    if (refusing_ == 0) return true;
    Take("", "");
    return false;
  }

  // Returns whether a reservation has made a declaration needless.
  bool ClaimAhead(Holds::When when) {
    absl::StatusOr<Holds::Claimed> claimed = peers_.holds_.Claim(far_.aim, Claimant(), when);
    if (!claimed.ok() || !claimed->hold) return false;
    far_.hold = std::move(claimed->hold);
    return claimed->reservation && TakeUp(*std::move(claimed->reservation));
  }

  // Under any other name, a QP could be meant for another owner at the same address, whose connect
  // the reservation would then refuse.
  Advances::Tickets NextTickets() {
    const auto& [siblings, handle, ticket] = given_.in_context;
    if (siblings == nullptr || !device_ || !peers_.agent_.WantsOnlyJob()) return {};
    return siblings->Advance(peers_.advances_, handle, far_.aim);
  }

  // It leaves out each number that the kernel does not bear out, as OwnNumber does.
  control::Advance AdvanceOf(const Advances::Tickets& tickets) {
    if (tickets.empty()) return {};
    std::vector<uint32_t> doubted;
    for (const auto& ticket : tickets) {
      if (!ticket->firmware_has_said) doubted.push_back(ticket->number);
    }
    const auto proven = peers_.local_qps_.OwnAmong(*device_, given_.path.port, doubted);
    control::Advance advance = {tickets.front()->id};
    for (const auto& ticket : tickets) {
      if (ticket->firmware_has_said || proven.contains(ticket->number))
        advance.qps.push_back(ticket->number);
    }
    return advance;
  }

  // `is_shared`: the agent has named some peer at this address before. Elsewhere a claim that comes
  // before the verdict could keep an honest job from a machine that this one may not even reach.
  absl::Status Declare(bool is_shared) {
    const bool declares = guards_ && rests_on_owner_;
    const bool claims = declares && is_shared;
    const Advances::Tickets tickets = claims ? NextTickets() : Advances::Tickets();
    const control::Advance advance = AdvanceOf(tickets);
    if (claims && advance.qps.empty() && ClaimAhead(Holds::When::kIfReserved))
      return absl::OkStatus();
    bool has_taken_up = false;
    // The claim waits for the last moment, as the far QP may declare first meanwhile.
    const auto prepare = [&]() -> std::optional<control::QpPair> {
      has_taken_up = claims && ClaimAhead(Holds::When::kAlways);
      if (has_taken_up && advance.qps.empty()) return std::nullopt;
      is_declaration_false_ = declares && !OwnNumber() && !has_taken_up;
      if (is_declaration_false_) far_.hold.reset();
      const Advances::Ticket* own = OwnTicket();
      return control::QpPair{given_.peer_qp, declares ? own_number_ : std::nullopt,
                             far_.hold != nullptr, own == nullptr ? 0 : own->id, advance};
    };
    absl::StatusOr<AgentLink::Answer> answer =
        peers_.agent_.Ask(control::Question::Of::kQp, far_.aim, prepare);
    if (answer.ok() && !tickets.empty()) peers_.advances_.NoteReserved(tickets, *answer);
    if (has_taken_up) return absl::OkStatus();
    RETURN_IF_ERROR(answer.status());
    Take(std::move(answer->peer.sandbox), std::move(answer->peer.names));
    is_declaration_false_ &= !answer->peer.is_sole;
    return absl::OkStatus();
  }

  // A rival loses to the far QP's own job: it has guessed the number, or kept it from an earlier
  // QP.
  bool IsOfOwnJob(bool asks_again) {
    if (!far_.names) FindLocalOwner(true, false);
    std::string names = asks_again ? "" : far_.names.value_or("");
    if (names.empty()) names = peers_.AskNames(control::Question::Of::kQp, far_.aim).value_or("");
    return policy::HasName(names, policy::kSelfPeers) || policy::HasName(names, policy::kJobPeers);
  }

  absl::StatusOr<Obstacle> TakeHolds() {
    const Obstacle held = policy::Need{.key = policy::Key::kHeldQp, .value = given_.peer_qp};
    const Obstacle false_number =
        policy::Need{.key = policy::Key::kForeignQp, .value = given_.number.value_or(0)};
    if (is_declaration_false_) return false_number;
    if (!far_.hold || !peers_.holds_.Has(far_.aim)) {
      // Whoever has taken over a claim since the answer may have the far QP's number by now.
      const bool was_taken_over = far_.hold != nullptr;
      ASSIGN_OR_RETURN(Holds::Claimed claimed, peers_.holds_.Claim(far_.aim, Claimant()));
      if (claimed.rival && IsOfOwnJob(was_taken_over)) {
        ASSIGN_OR_RETURN(claimed, peers_.holds_.TakeOver(far_.aim, Claimant()));
      }
      far_.hold = std::move(claimed.hold);
    }
    if (!far_.hold) return held;
    if (!rests_on_owner_ || !is_own_sandbox_ || !far_.sandbox.empty()) return Obstacle();

    // Both ends are here, so the broker does for itself what the far node does for a declaration.
    if (given_.number == given_.peer_qp && far_.aim.peer == tenancy::AsPeer(far_.aim.source))
      return Obstacle();
    const auto local = peers_.FindLocal(far_.aim.peer, tenancy::Addresses::kRecent);
    if (!OwnNumber() || !local) return false_number;
    ASSIGN_OR_RETURN(const Holds::Claimed claimed,
                     peers_.holds_.TakeOver(
                         {local->source, tenancy::AsPeer(far_.aim.source), *own_number_}, {}));
    far_.reverse_hold = claimed.hold;
    return far_.reverse_hold ? Obstacle() : held;
  }

  Peers& peers_;
  const Connecting& given_;
  const bool guards_ = !given_.only_looks && peers_.Guards(given_.layers);
  FarEnd far_;
  std::optional<uint32_t> device_;
  policy::LayerSet refusing_ = 0;  // the judging layers that refuse the peer, as it is known so far
  bool is_infiniband_ = false;
  bool rests_on_owner_ = false;  // a layer that enforces does not allow the address alone
  bool is_local_ = false;        // the peer's address is of this node and network namespace
  bool is_own_sandbox_ = false;  // this broker can hold an aim on the far QP's behalf
  bool has_checked_number_ = false;
  std::optional<uint32_t> own_number_;
  bool is_declaration_false_ = false;
};

FarEnd Peers::Connect(const Connecting& connecting, policy::Needs& needs) {
  return Connector(*this, connecting).Run(needs);
}

}  // namespace rdmashim::broker
