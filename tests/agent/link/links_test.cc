// Real links between agents of one process, on the loopback interface.

#include <arpa/inet.h>
#include <fcntl.h>
#include <gmock/gmock.h>
#include <linux/tcp.h>
#include <openssl/err.h>

#include <deque>

#include "absl/strings/str_cat.h"
#include "agent/link/frame.h"
#include "agent/link/tls.h"
#include "agent/link/tls_links.h"
#include "base/files.h"
#include "tests/agent/link/run_until.h"

namespace rdmashim::agent {
namespace {

using Code = absl::StatusCode;
using testing::HasSubstr;
using Reply = std::optional<absl::StatusOr<std::string>>;

MATCHER_P2(Fails, code, words, "") {
  *result_listener << arg.status();
  return arg.status().code() == code && arg.status().message().find(words) != std::string::npos;
}

sockaddr_in Loopback(uint32_t last_byte, uint16_t port) {
  return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK - 1 + last_byte)}, {}};
}

uint16_t PortOf(const Links& links) { return ParseEndpoint(links.endpoint(), 0).value().port; }

// The result is non-blocking.
UniqueFd Dial(const Links& links, uint32_t from_last_byte = 1) {
  UniqueFd fd(socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in from = Loopback(from_last_byte, 0);
  const sockaddr_in to = Loopback(1, PortOf(links));
  EXPECT_EQ(bind(fd.get(), reinterpret_cast<const sockaddr*>(&from), sizeof from), 0);
  EXPECT_EQ(connect(fd.get(), reinterpret_cast<const sockaddr*>(&to), sizeof to), 0);
  fcntl(fd.get(), F_SETFL, O_NONBLOCK);
  return fd;
}

bool HasBeenClosed(const UniqueFd& fd) {
  std::array<char, 4096> bytes{};
  const ssize_t size = read(fd.get(), bytes.data(), bytes.size());
  return size == 0 || (size < 0 && errno != EAGAIN);
}

class Link : public testing::Test {
 protected:
  // It echoes, but for "wait", whose answer it keeps.
  std::unique_ptr<TlsLinks> Agent(const SiteKeys& keys, LinkLimits limits = {}, uint16_t port = 0) {
    auto links = TlsLinks::Listen(loop_, {"127.0.0.1", port}, keys, limits).value();
    for (const Service service : {Service::kPeers, Service::kCommands}) {
      links->Serve(service, [this](std::string_view request, Done<std::string> answer) {
        ++served_;
        if (request == "wait") return kept_.push_back(std::move(answer));
        answer(std::string(request));
      });
    }
    return links;
  }

  const Reply& Begin(Links& from, const std::string& to, std::string request,
                     absl::Duration patience = absl::Minutes(5),
                     Service service = Service::kPeers) {
    Reply& reply = replies_.emplace_back();
    from.Call(to, service, std::move(request), patience, [&](absl::StatusOr<std::string> answer) {
      EXPECT_FALSE(reply.has_value());
      reply = std::move(answer);
    });
    EXPECT_FALSE(reply.has_value());
    return reply;
  }

  absl::StatusOr<std::string> End(const Reply& reply) {
    EXPECT_TRUE(Until([&] { return reply.has_value(); }));
    return reply.value_or(absl::UnknownError("no answer"));
  }

  absl::StatusOr<std::string> Ask(Links& from, const Links& to, std::string request = "hello",
                                  Service service = Service::kPeers) {
    return End(Begin(from, to.endpoint(), std::move(request), absl::Minutes(5), service));
  }

  bool Until(const std::function<bool()>& holds) { return RunUntil(loop_, holds); }

  // A holder of the key that writes whatever it likes.
  struct Raw {
    UniqueFd fd;
    std::unique_ptr<TlsSession> session;
    bool is_open = false;
  };
  Raw Open(const Links& to, const std::string& address = "127.0.0.1") {
    Raw raw{Dial(to), nullptr};
    raw.session = tls_.NewSession(Tls::Role::kCaller, raw.fd.get(), address);
    SSL* const ssl = raw.session->ssl.get();
    EXPECT_TRUE(Until([&] {
      const int error = SSL_get_error(ssl, SSL_do_handshake(ssl));
      raw.is_open = error == SSL_ERROR_NONE;
      return error != SSL_ERROR_WANT_READ;
    }));
    ERR_clear_error();
    return raw;
  }
  static void Write(Raw& raw, const std::string& bytes) {
    ASSERT_EQ(SSL_write(raw.session->ssl.get(), bytes.data(), std::ssize(bytes)), bytes.size());
  }

  IoLoop loop_;
  const SiteKeys keys_ = {NewKey().value()};
  Tls tls_{keys_};
  int served_ = 0;
  std::vector<Done<std::string>> kept_;
  std::deque<Reply> replies_;
  std::unique_ptr<TlsLinks> a_ = Agent(keys_);
  std::unique_ptr<TlsLinks> b_ = Agent(keys_);
};

TEST_F(Link, CallsShareOneLinkAndAreAnsweredInAnyOrder) {
  const Reply& first = Begin(*a_, b_->endpoint(), "wait");
  EXPECT_EQ(Ask(*a_, *b_, "second").value(), "second");
  EXPECT_EQ(Ask(*a_, *b_, "").value(), "");
  EXPECT_FALSE(first.has_value());
  kept_.at(0)(absl::NotFoundError("no such QP"));
  EXPECT_EQ(End(first).status(), absl::NotFoundError("no such QP"));
  EXPECT_EQ(a_->counts().outgoing, 1);
  EXPECT_EQ(b_->counts().incoming, 1);
}

TEST_F(Link, AnAgentIsFoundByNameAndCanCallItself) {
  auto named = TlsLinks::Listen(loop_, {"localhost", 0}, keys_).value();
  EXPECT_THAT(Ask(*named, *named), Fails(Code::kUnimplemented, "does not serve"));
  EXPECT_THAT(End(Begin(*a_, "no host", "")), Fails(Code::kUnavailable, "is no address"));
}

TEST_F(Link, CallsOfOneTurnTakeOnePacketAndSoDoTheirAnswers) {
  const auto packets = [] {
    uint32_t sum = 0;
    for (const std::string& fd : ListFolder("/proc/self/fd")) {
      tcp_info info{};
      socklen_t size = sizeof info;
      if (getsockopt(std::stoi(fd), IPPROTO_TCP, TCP_INFO, &info, &size) == 0)
        sum += info.tcpi_data_segs_out - info.tcpi_total_retrans;
    }
    return sum;
  };
  ASSERT_TRUE(Ask(*a_, *b_).ok());
  const uint32_t before = packets();
  for (int i = 0; i < 100; ++i) Begin(*a_, b_->endpoint(), "declaration");
  EXPECT_TRUE(End(replies_.back()).ok());
  EXPECT_EQ(packets() - before, 2);
}

TEST_F(Link, EachServiceCarriesItsLargestBodyAndNoMore) {
  for (const Service service : {Service::kPeers, Service::kCommands}) {
    std::string body(MostBodyBytes(service), 'x');
    for (size_t i = 0; i < body.size(); i += 1001) body[i] = static_cast<char>(i);
    EXPECT_TRUE(Ask(*a_, *b_, body, service).value() == body);
    EXPECT_THAT(Ask(*a_, *b_, body + "x", service), Fails(Code::kOutOfRange, "the request has"));
    const Reply& reply = Begin(*a_, b_->endpoint(), "wait", absl::Minutes(5), service);
    ASSERT_TRUE(Until([&] { return !kept_.empty(); }));
    std::exchange(kept_, {})[0](body + "x");
    EXPECT_THAT(End(reply), Fails(Code::kOutOfRange, "the answer has"));
  }
}

TEST_F(Link, ACallEndsWithItsPatienceAndItsLateAnswerIsDropped) {
  const Reply& patient = Begin(*a_, b_->endpoint(), "wait");
  EXPECT_THAT(End(Begin(*a_, b_->endpoint(), "wait", absl::Milliseconds(50))),
              Fails(Code::kDeadlineExceeded, b_->endpoint()));
  ASSERT_TRUE(Until([&] { return kept_.size() == 2; }));
  kept_[1]("late");
  kept_[0]("in time");
  EXPECT_EQ(End(patient).value(), "in time");
}

TEST_F(Link, ARestartFailsTheWaitingCallsAndTheNextReconnects) {
  const std::string endpoint = b_->endpoint();
  const uint16_t port = PortOf(*b_);
  const Reply& waiting = Begin(*a_, endpoint, "wait");
  ASSERT_TRUE(Until([&] { return !kept_.empty(); }));
  b_.reset();
  kept_[0]("to nobody");
  EXPECT_THAT(End(waiting), Fails(Code::kUnavailable, "closed the connection"));
  EXPECT_THAT(End(Begin(*a_, endpoint, "")),
              Fails(Code::kUnavailable, "is rdmashim-agent running"));
  b_ = Agent(keys_, {}, port);
  EXPECT_TRUE(Ask(*a_, *b_).ok());
  EXPECT_EQ(a_->counts().failed_links, 2);
}

TEST_F(Link, ALongWaitOutlastsSilenceOnlyWhileTheOtherLoopTurns) {
  a_ = Agent(keys_, {.quiet = absl::Milliseconds(20), .pong = absl::Seconds(1)});
  IoLoop other_loop;
  auto other = TlsLinks::Listen(other_loop, {"127.0.0.1", 0}, keys_).value();
  other->Serve(Service::kPeers, [](std::string_view, const Done<std::string>&) {});
  const Reply& waiting = Begin(*a_, other->endpoint(), "");
  for (const absl::Time end = loop_.Now() + absl::Seconds(2.5); loop_.Now() < end;)
    for (IoLoop* loop : {&loop_, &other_loop}) RunFor(*loop, absl::Milliseconds(5));
  EXPECT_FALSE(waiting.has_value());
  EXPECT_THAT(End(waiting), Fails(Code::kUnavailable, "it has been silent"));
}

TEST_F(Link, AnIdleLinkIsClosedAndMadeAgain) {
  a_ = Agent(keys_, {.quiet = absl::Milliseconds(20), .idle = absl::Milliseconds(100)});
  ASSERT_TRUE(Ask(*a_, *b_).ok());
  EXPECT_TRUE(Until([&] { return a_->counts().outgoing + b_->counts().incoming == 0; }));
  EXPECT_TRUE(Ask(*a_, *b_).ok());
  EXPECT_EQ(a_->counts().failed_links, 0);
}

TEST_F(Link, EachEndBoundsTheCallsThatWait) {
  const auto bounded = Agent(keys_, {.calls = 2});
  for (const auto& [from, to] : {std::pair{bounded.get(), b_.get()}, {a_.get(), bounded.get()}}) {
    Begin(*from, to->endpoint(), "wait");
    const Reply& second = Begin(*from, to->endpoint(), "wait");
    EXPECT_THAT(Ask(*from, *to), Fails(Code::kResourceExhausted, "2 calls"));
    ASSERT_TRUE(Until([&] { return kept_.size() == 2; }));
    for (const auto& answer : std::exchange(kept_, {})) answer("");
    EXPECT_TRUE(End(second).ok());
    EXPECT_TRUE(Ask(*from, *to).ok());
  }
}

TEST_F(Link, EachEndBoundsTheBytesThatWait) {
  const auto bounded = Agent(keys_, {.unsent_bytes = 1000});
  const std::string body(600, 'x');
  for (const auto& [from, to] : {std::pair{bounded.get(), b_.get()}, {a_.get(), bounded.get()}}) {
    const Reply& first = Begin(*from, to->endpoint(), body);
    EXPECT_THAT(Ask(*from, *to, body), Fails(Code::kResourceExhausted, "try again later"));
    EXPECT_TRUE(End(first).ok());
    EXPECT_TRUE(Ask(*from, *to, body).ok());
  }
}

TEST_F(Link, AnotherKeyGetsNothingInEitherDirection) {
  const auto stranger = Agent({NewKey().value()});
  EXPECT_THAT(Ask(*stranger, *a_), Fails(Code::kUnavailable, "the site's key"));
  EXPECT_THAT(Ask(*a_, *stranger), Fails(Code::kUnavailable, "the site's key"));
  EXPECT_EQ(served_, 0);
  EXPECT_EQ(a_->counts().refused_handshakes, 1);
  stranger->SetKeys(keys_);
  EXPECT_TRUE(Ask(*stranger, *a_).ok());
}

// As a user could, who has taken the port of an agent that is down.
TEST_F(Link, AListenerThatShowsACertificateInPlaceOfTheKeyGetsNoCall) {
  const std::unique_ptr<EVP_PKEY, FreeWith<EVP_PKEY_free>> key(
      EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"));
  const std::unique_ptr<X509, FreeWith<X509_free>> certificate(X509_new());
  X509_gmtime_adj(X509_getm_notBefore(certificate.get()), 0);
  X509_gmtime_adj(X509_getm_notAfter(certificate.get()), 3600);
  X509_set_pubkey(certificate.get(), key.get());
  X509_sign(certificate.get(), key.get(), nullptr);
  const std::unique_ptr<SSL_CTX, FreeWith<SSL_CTX_free>> context(SSL_CTX_new(TLS_server_method()));
  ASSERT_EQ(SSL_CTX_use_cert_and_key(context.get(), certificate.get(), key.get(), nullptr, 1), 1);

  const sockaddr_in address = Loopback(1, PortOf(*b_));
  const Reply& reply = Begin(*a_, b_->endpoint(), "secret");
  b_.reset();
  const UniqueFd listener(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));
  ASSERT_EQ(bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
  ASSERT_EQ(listen(listener.get(), 1), 0);
  UniqueFd fd;
  ASSERT_TRUE(Until([&] {
    return static_cast<bool>(
        fd = UniqueFd(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK)));
  }));
  const std::unique_ptr<SSL, FreeWith<SSL_free>> ssl(SSL_new(context.get()));
  SSL_set_fd(ssl.get(), fd.get());
  EXPECT_TRUE(Until([&] { return SSL_accept(ssl.get()) == 1 || reply.has_value(); }));
  EXPECT_THAT(End(reply), Fails(Code::kUnavailable, "certificate verify failed"));
}

TEST_F(Link, TheKeysNameIsOfNoUseWithoutTheKey) {
  const UniqueFd fd = Dial(*a_);
  const auto session = tls_.NewSession(Tls::Role::kCaller, fd.get(), "127.0.0.1");
  session->key[0] ^= 1;
  EXPECT_EQ(SSL_do_handshake(session->ssl.get()), -1);
  EXPECT_TRUE(Until([&] { return a_->counts().refused_handshakes == 1; }));
  EXPECT_TRUE(Open(*a_).is_open);
}

TEST_F(Link, ACallThatWasMeantForAnotherNodeIsRefused) {
  EXPECT_FALSE(Open(*a_, "127.0.0.2").is_open);
  EXPECT_TRUE(Open(*a_, "127.0.0.1").is_open);
}

TEST_F(Link, TheKeyChangesNodeByNodeAndTheOldOnesLinksAreClosed) {
  const SiteKey old = keys_[0];
  const SiteKey fresh = NewKey().value();
  Raw thief = Open(*a_);
  for (const SiteKeys& step : {SiteKeys{old, fresh}, SiteKeys{fresh, old}, SiteKeys{fresh}}) {
    EXPECT_FALSE(HasBeenClosed(thief.fd));
    for (TlsLinks* node : {a_.get(), b_.get()}) {
      node->SetKeys(step);
      RunFor(loop_, absl::Milliseconds(20));
      EXPECT_TRUE(Ask(*a_, *b_).ok());
      EXPECT_TRUE(Ask(*b_, *a_).ok());
    }
  }
  EXPECT_TRUE(HasBeenClosed(thief.fd));
  EXPECT_FALSE(Open(*a_).is_open);
}

TEST_F(Link, BytesThatAreNoTlsAreRefused) {
  std::string frame;
  Frame{.body = "hello"}.AppendTo(frame);
  for (const std::string& bytes :
       {frame, std::string("GET / HTTP/1.1\r\n\r\n"), std::string(5000, '\x16')}) {
    const UniqueFd fd = Dial(*a_);
    ASSERT_TRUE(WriteAll(fd.get(), bytes));
    shutdown(fd.get(), SHUT_WR);
    EXPECT_TRUE(Until([&] { return HasBeenClosed(fd); }));
  }
  EXPECT_EQ(a_->counts().refused_handshakes, 3);
  EXPECT_EQ(served_, 0);
  Raw holder = Open(*a_);
  Write(holder, frame);
  EXPECT_TRUE(Until([&] { return served_ == 1; }));
}

TEST_F(Link, AFrameThatIsTooLargeOrMalformedEndsTheLinkAtItsHeader) {
  std::string good;
  Frame{}.AppendTo(good);
  const auto with = [&](size_t at, const std::string& bytes) {
    return std::string(good).replace(at, bytes.size(), bytes);
  };
  for (const std::string& header : {with(0, {1, 0, 0x10, 0}), with(0, {1, 0, 0, 4, 0, 1}),
                                    with(4, {1}), with(4, {4}), with(5, {2}), with(6, {17})}) {
    Raw raw = Open(*a_);
    Write(raw, header);
    EXPECT_TRUE(Until([&] { return HasBeenClosed(raw.fd); }));
  }
  EXPECT_EQ(served_, 0);
}

TEST_F(Link, AHandshakeThatStallsIsEndedAtBothEnds) {
  const auto hasty = Agent(keys_, {.opening = absl::Milliseconds(100)});
  const UniqueFd fd = Dial(*hasty);
  ASSERT_TRUE(WriteAll(fd.get(), "\x16"));
  EXPECT_TRUE(Until([&] { return HasBeenClosed(fd); }));

  IoLoop stopped;
  const auto frozen = TlsLinks::Listen(stopped, {"127.0.0.1", 0}, keys_).value();
  EXPECT_THAT(Ask(*hasty, *frozen), Fails(Code::kUnavailable, "no link was made within 100ms"));
}

TEST_F(Link, AFloodOfSlowHandshakesIsBoundedAndPushesOutNoHolderOfTheKey) {
  const LinkLimits limits = {.opening = absl::Minutes(5)};
  b_ = Agent(keys_, limits);
  // It is in the middle of its handshake all the while, and has the flood's address.
  const UniqueFd fd = Dial(*b_);
  const auto session = tls_.NewSession(Tls::Role::kCaller, fd.get(), "127.0.0.1");
  ASSERT_EQ(SSL_do_handshake(session->ssl.get()), -1);

  std::vector<UniqueFd> flood;
  const auto add = [&](uint32_t addresses, size_t kept) {
    for (uint32_t i = 0; i < 300; ++i) {
      flood.push_back(Dial(*b_, 1 + i % addresses));
      WriteAll(flood.back().get(), "\x16\x03\x01");
      RunFor(loop_, absl::ZeroDuration());
    }
    EXPECT_TRUE(Until([&] { return b_->counts().refused_handshakes == flood.size() - kept; }));
    EXPECT_TRUE(
        Until([&] { return std::ranges::count(flood, false, HasBeenClosed) == ssize_t(kept); }));
  };
  add(1, limits.strangers_of_one_address);
  add(100, limits.strangers);
  EXPECT_TRUE(Ask(*a_, *b_).ok());
  EXPECT_EQ(SSL_do_handshake(session->ssl.get()), 1);
  EXPECT_TRUE(Until([&] { return b_->counts().incoming == 2; }));
}

}  // namespace
}  // namespace rdmashim::agent
