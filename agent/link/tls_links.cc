#include "agent/link/tls_links.h"

#include "absl/strings/str_cat.h"
#include "agent/link/answering_end.h"
#include "agent/link/calling_end.h"
#include "agent/link/lobby.h"
#include "base/log.h"
#include "base/status_macros.h"

namespace rdmashim::agent {
namespace {

class AllLinks final : public TlsLinks, AnsweringEnd::Owner {
 public:
  AllLinks(IoLoop& loop, SiteKeys keys, const LinkLimits& limits)
      : loop_(loop), tls_(std::move(keys)), limits_(limits) {}

  // NOLINTNEXTLINE(bugprone-exception-escape): cancelling a timer does not fail
  ~AllLinks() override {
    for (const auto& channel : Channels()) channel->Abandon();
  }

  absl::Status Start(Endpoint endpoint) {
    ASSIGN_OR_RETURN(acceptor_,
                     Acceptor::Listen(loop_, endpoint, std::bind_front(&AllLinks::Accept, this)));
    endpoint.port = acceptor_->port();
    endpoint_ = endpoint.Text();
    return absl::OkStatus();
  }

  void Serve(Service service, Handler handler) override {
    handlers_[static_cast<size_t>(service)] = std::move(handler);
  }

  void Call(const std::string& endpoint, Service service, std::string request,
            absl::Duration patience, Done<std::string> done) override {
    ++counts_.calls;
    const absl::StatusOr<CallingEnd*> link =
        request.size() <= MostBodyBytes(service)
            ? LinkTo(endpoint, service)
            : absl::OutOfRangeError(absl::StrCat("the request has ", request.size(),
                                                 " bytes, and the most is ",
                                                 MostBodyBytes(service)));
    if (link.ok()) return (*link)->Call(service, request, patience, std::move(done));
    ++counts_.failed_calls;
    loop_.Post([done = std::move(done), status = link.status()] { done(status); });
  }

  [[nodiscard]] const std::string& endpoint() const override { return endpoint_; }

  void SetKeys(SiteKeys keys) override {
    tls_.keys = std::move(keys);
    for (const auto& channel : Channels()) {
      const TlsSession* const session = channel->session();
      if (session != nullptr && session->key != SiteKey{} &&
          std::ranges::count(tls_.keys, session->key) == 0)
        channel->Close("its key has been withdrawn");
    }
  }

  [[nodiscard]] LinkCounts counts() const override {
    LinkCounts counts = counts_;
    for (const auto& links : outgoing_)
      for (const auto& [endpoint, link] : links) counts.outgoing += link->is_open() ? 1 : 0;
    return counts;
  }

 private:
  absl::StatusOr<CallingEnd*> LinkTo(const std::string& endpoint, Service service) {
    auto& links = outgoing_[static_cast<size_t>(service)];
    if (const auto link = links.find(endpoint); link != links.end()) return link->second.get();
    absl::StatusOr<Endpoint> parsed = ParseEndpoint(endpoint, kLinkPort);
    if (!parsed.ok()) return absl::UnavailableError(parsed.status().message());
    if (links.size() >= limits_.links)
      return absl::ResourceExhaustedError(absl::StrCat("this agent has ", links.size(), " links"));
    const auto link =
        std::make_shared<CallingEnd>(loop_, tls_, limits_, counts_, *std::move(parsed),
                                     [&links, endpoint] { links.erase(endpoint); });
    links.emplace(endpoint, link);
    link->Dial();
    return link.get();
  }

  void Accept(Socket socket, const std::string& from) {
    Owner& owner = *this;
    const auto end =
        std::make_shared<AnsweringEnd>(loop_, std::move(socket), from, owner, handlers_, limits_);
    incoming_.emplace(end.get(), end);
    end->Start(tls_);
    if (end->is_closed() || end->is_open()) return;
    // An agent's first message shows the key, so a stranger cannot push it out even from the same
    // address, as a user of its node could.
    Lobby<AnsweringEnd>& lobby = end->session()->HasSeenKey() ? handshakes_ : strangers_;
    if (AnsweringEnd* const oldest = lobby.Enter(from, end.get()))
      oldest->Close("too many connections were in their handshakes");
  }

  void Opened(AnsweringEnd& end) override {
    LeaveLobbies(end);
    if (++counts_.incoming > limits_.links) end.Close("this agent has too many links");
  }

  void Closed(AnsweringEnd& end, const std::string& why) override {
    if (end.has_opened()) {
      --counts_.incoming;
    } else {
      LeaveLobbies(end);
      ++counts_.refused_handshakes;
      // A flood must not fill the journal.
      if (const absl::Time now = loop_.Now(); now >= next_complaint_) {
        next_complaint_ = now + absl::Seconds(10);
        Log(LogLevel::kWarn, absl::StrCat("refused a connection from ", end.from(), ": ", why));
      }
    }
    incoming_.erase(&end);
  }

  void LeaveLobbies(AnsweringEnd& end) {
    strangers_.Leave(end.from(), &end);
    handshakes_.Leave(end.from(), &end);
  }

  [[nodiscard]] std::vector<std::shared_ptr<Channel>> Channels() const {
    std::vector<std::shared_ptr<Channel>> all;
    for (const auto& links : outgoing_)
      for (const auto& [endpoint, link] : links) all.push_back(link);
    for (const auto& [pointer, link] : incoming_) all.push_back(link);
    return all;
  }

  IoLoop& loop_;
  Tls tls_;
  LinkLimits limits_;
  LinkCounts counts_;
  Handlers handlers_;
  std::string endpoint_;
  std::shared_ptr<Acceptor> acceptor_;
  std::array<absl::flat_hash_map<std::string, std::shared_ptr<CallingEnd>>,
             static_cast<size_t>(Service::kCount)>
      outgoing_;
  absl::flat_hash_map<AnsweringEnd*, std::shared_ptr<AnsweringEnd>> incoming_;
  Lobby<AnsweringEnd> strangers_{limits_.strangers, limits_.strangers_of_one_address};
  Lobby<AnsweringEnd> handshakes_{limits_.handshakes, limits_.handshakes};
  absl::Time next_complaint_ = absl::InfinitePast();
};

}  // namespace

absl::StatusOr<std::unique_ptr<TlsLinks>> TlsLinks::Listen(IoLoop& loop, const Endpoint& endpoint,
                                                           SiteKeys keys, LinkLimits limits) {
  auto links = std::make_unique<AllLinks>(loop, std::move(keys), limits);
  RETURN_IF_ERROR(links->Start(endpoint));
  return links;
}

}  // namespace rdmashim::agent
