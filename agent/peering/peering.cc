#include "agent/peering/peering.h"

#include <fcntl.h>
#include <linux/rtnetlink.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <set>

#include "absl/strings/str_cat.h"
#include "agent/peering/declarations.h"
#include "agent/peering/questions.h"
#include "base/files.h"
#include "base/status_macros.h"
#include "base/unix_socket.h"
#include "control/messages.h"

namespace rdmashim::agent {
namespace {

uint64_t NewIncarnation() {
  // std::random_device would make the packages need glibc 2.36.
  uint64_t random = tenancy::BootNanoseconds();
  std::ignore = getentropy(&random, sizeof random);
  return random | 1;
}

void Drain(const UniqueFd& fd) {
  for (std::array<char, 4096> bytes{};
       read(fd.get(), bytes.data(), bytes.size()) > 0 || errno == ENOBUFS;)
    errno = 0;
}

class NodePeering : public Peering, Directory::Listener {
 public:
  NodePeering(Loop& loop, Links& links, Directory& directory)
      : loop_(loop), links_(links), directory_(directory) {}

  absl::Status Start() {
    RETURN_IF_ERROR(OpenFiles());
    directory_.Start(*this);
    links_.Serve(Service::kPeers, std::bind_front(&NodePeering::AnswerAgent, this));
    loop_.WhileReadable(server_.get(), [this] { return Accept(), true; });
    loop_.WhileReadable(registry_events_.get(), [this] {
      Drain(registry_events_);
      WatchRegistry();
      sandboxes_.Sync();
      return true;
    });
    loop_.WhileReadable(address_events_.get(), [this] {
      Drain(address_events_);
      // A GID follows its address a moment later.
      if (!std::exchange(is_scan_due_, true))
        loop_.After(absl::Milliseconds(200), [this] { ReadAddresses(); });
      return true;
    });
    tenancy::TidyImposedHolds();
    Tick(0);
    return absl::OkStatus();
  }

  [[nodiscard]] Counts counts() const override {
    Counts counts = counts_;
    counts.sandboxes = sandboxes_.all().size();
    counts.watched_nodes = nodes_.watched();
    return counts;
  }

 private:
  absl::Status OpenFiles() {
    const std::string folder = ParentOf(std::string(control::kAgentLease));
    mkdir(folder.c_str(), 0755);
    lease_ = UniqueFd(open(control::kAgentLease, O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
    if (!lease_) return absl::ErrnoToStatus(errno, "cannot write to " + folder);
    if (flock(lease_.get(), LOCK_EX | LOCK_NB) != 0)
      return absl::AlreadyExistsError("another rdmashim-agent runs on this node; stop that first");
    unlink(control::kAgentSocket);
    server_ =
        UnixSocket(SOCK_SEQPACKET | SOCK_NONBLOCK, control::kAgentSocket, SocketEnd::kListening);
    registry_events_ = UniqueFd(inotify_init1(IN_NONBLOCK | IN_CLOEXEC));
    address_events_ =
        UniqueFd(socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE));
    const sockaddr_nl groups = {AF_NETLINK, 0, 0, RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};
    if (!server_ || !registry_events_ ||
        bind(address_events_.get(), reinterpret_cast<const sockaddr*>(&groups), sizeof groups) != 0)
      return absl::ErrnoToStatus(errno, "cannot listen for this node's brokers");
    return absl::OkStatus();
  }

  // The first sandbox makes the registry.
  bool WatchRegistry() {
    return is_registry_watched_ = inotify_add_watch(registry_events_.get(), control::kRegistry,
                                                    IN_MOVED_TO | IN_DELETE) >= 0;
  }

  void Tick(uint64_t second) {
    constexpr uint64_t kAddressesPeriod = 30;  // a LID changes with no event
    constexpr uint64_t kSandboxesPeriod = 5;   // and so does a dead broker's last process
    constexpr uint64_t kLongestWait = 240;
    if (second % kAddressesPeriod == 0) ReadAddresses();
    if ((!is_registry_watched_ && WatchRegistry()) || second % kSandboxesPeriod == 0)
      sandboxes_.Sync();
    if (second % kLongestWait == 0) AnswerWaiting();
    const bool is_current = directory_.IsCurrent() && sandboxes_.AreUpToDate();
    const control::Lease lease = {
        incarnation_,
        is_current ? tenancy::BootNanoseconds() + absl::ToInt64Nanoseconds(kHandOverTime) : 0};
    std::ignore = pwrite(lease_.get(), &lease, sizeof lease, 0);
    loop_.After(absl::Seconds(1), [this, second] { Tick(second + 1); });
  }

  void ReadAddresses() {
    is_scan_due_ = false;
    const std::vector<control::Address> of_network = addresses_.OfNetwork();
    std::set<control::Address> all(of_network.begin(), of_network.end());
    for (const auto& [address, local] : addresses_.OfPorts(tenancy::Addresses::kRecent)) {
      if (!local.is_roce) all.insert(tenancy::AsPeer(address));
    }
    if (std::ranges::equal(all, own_addresses_)) return;
    own_addresses_.assign(all.begin(), all.end());
    directory_.SetNodeAddresses(own_addresses_);
    TakeCensus();
  }

  [[nodiscard]] bool IsHere(const control::Address& address) const {
    return std::ranges::binary_search(own_addresses_, address);
  }

  void TakeCensus() {
    Census census = {census_.version, own_addresses_};
    for (const auto& [sandbox, local] : sandboxes_.all()) {
      if (local->resident) census.residents.push_back(*local->resident);
      if (!local->resident) census.unknown.push_back(sandbox);
    }
    if (census == census_) return;
    census_ = std::move(census);
    ++census_.version;
    AnswerWaiting();
  }

  void AnswerWaiting() {
    const std::string bytes = waiting_.empty() ? "" : EncodePeerMessage(census_);
    for (const Done<std::string>& answer : std::exchange(waiting_, {})) answer(bytes);
  }

  void AnswerAgent(std::string_view request, Done<std::string> answer) {
    std::optional<PeerMessage> message = DecodePeerMessage(request);
    if (auto* declaration = message ? std::get_if<Declaration>(&*message) : nullptr) {
      if (!IsHere(declaration->question.peer)) return answer(EncodePeerMessage(FarOwners()));
      const auto own = questions_.DeclaredTo(tenancy::AsPeer(declaration->question.source));
      return declarations_.Answer(std::move(*declaration), own,
                                  [answer = std::move(answer)](FarOwners owners) {
                                    answer(EncodePeerMessage(std::move(owners)));
                                  });
    }
    const auto* wanted = message ? std::get_if<CensusRequest>(&*message) : nullptr;
    if (wanted == nullptr)
      return answer(absl::InvalidArgumentError("it is of another release; upgrade both agents"));
    constexpr size_t kMostWaiting = 1 << 16;
    if (wanted->unless_version != census_.version) return answer(EncodePeerMessage(census_));
    if (waiting_.size() == kMostWaiting) AnswerWaiting();
    waiting_.push_back(std::move(answer));
  }

  // A broker has one question at a time on each link, which only root can make.
  void Accept() {
    const auto link = std::make_shared<const UniqueFd>(
        accept4(server_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (*link) loop_.WhileReadable(link->get(), [this, link] { return AnswerBroker(link); });
  }

  bool AnswerBroker(const std::shared_ptr<const UniqueFd>& link) {
    errno = 0;
    if (!control::Receive(link->get(), frame_)) return errno == EAGAIN;
    const auto reply = [link](const absl::Status& status, const control::Message& message) {
      if (status.ok()) control::SendMessage(link->get(), message);
      if (!status.ok())
        control::Send(link->get(), control::Kind::kError, std::string(status.message()));
    };
    std::optional<control::Message> request = control::Decode(frame_.body());
    if (auto* question = request ? std::get_if<control::Question>(&*request) : nullptr) {
      questions_.Answer(std::move(*question), [reply](absl::StatusOr<control::Owners> owners) {
        reply(owners.status(), owners.ok() ? *std::move(owners) : control::Owners());
      });
      return true;
    }
    auto* announcement = request ? std::get_if<control::Announcement>(&*request) : nullptr;
    if (announcement == nullptr) return false;
    sandboxes_.Announce(std::move(*announcement), [reply](const absl::StatusOr<Local>& local) {
      reply(local.ok() ? absl::OkStatus()
                       : absl::UnavailableError(absl::StrCat("this node's rdmashim-agent says: ",
                                                             local.status().message())),
            control::Done());
    });
    return true;
  }

  void IdentityChanged(const Resident& local) override { sandboxes_.SetResident(local); }

  void AddressChanged(const std::string& sandbox, const control::Address& address,
                      const std::optional<Resident>& pod) override {
    const Local local = sandboxes_.Find(sandbox);
    if (!local) return;
    // The directory may tell of pods before it has said whose this sandbox is.
    sandboxes_.WhenKnown(sandbox, [=, this](const absl::StatusOr<Local>& known) {
      if (known.ok()) questions_.SetPod(local, address, pod);
    });
  }

  [[nodiscard]] bool IsWanted(const std::string& endpoint) const {
    return std::ranges::any_of(sandboxes_.all(), [&](const auto& item) {
      return std::ranges::any_of(item.second->endpoints,
                                 [&](const auto& used) { return used.second == endpoint; });
    });
  }

  Loop& loop_;
  Links& links_;
  Directory& directory_;
  const uint64_t incarnation_ = NewIncarnation();
  Counts counts_;

  UniqueFd lease_;
  UniqueFd server_;
  UniqueFd registry_events_;
  UniqueFd address_events_;
  bool is_registry_watched_ = false;
  bool is_scan_due_ = false;
  control::Frame frame_{};

  tenancy::Addresses addresses_;
  std::vector<control::Address> own_addresses_;
  Census census_ = {incarnation_};
  std::vector<Done<std::string>> waiting_;  // for the next census

  LocalSandboxes sandboxes_{
      loop_,
      directory_,
      incarnation_,
      {[this] { TakeCensus(); }, [this](const Local& local) { questions_.Rename(local); },
       [this](const Local& local) { declarations_.SandboxEnded(local->entry.sandbox); },
       std::bind_front(&Declarations::PeerEnded, &declarations_)}};
  FarNodes nodes_{loop_,
                  links_,
                  {std::bind_front(&NodePeering::AnswerAgent, this),
                   [this](const std::string& endpoint, const Census* census) {
                     questions_.Hear(endpoint, census);
                   },
                   std::bind_front(&NodePeering::IsWanted, this)}};
  Questions questions_{
      loop_, directory_, sandboxes_, nodes_, counts_, [this](const control::Address& address) {
        return IsHere(address) ? links_.endpoint() : "";
      }};
  Declarations declarations_{loop_, sandboxes_, addresses_, counts_,
                             std::bind_front(&Questions::Follow, &questions_)};
};

}  // namespace

absl::StatusOr<std::unique_ptr<Peering>> Peering::Start(Loop& loop, Links& links,
                                                        Directory& directory) {
  auto peering = std::make_unique<NodePeering>(loop, links, directory);
  RETURN_IF_ERROR(peering->Start());
  return peering;
}

}  // namespace rdmashim::agent
