#include "agent/link/tls.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace rdmashim::agent {
namespace {

// The first word of an identity. The others are the key's name and the listener's address.
constexpr const char* kLinkVersion = "rdmashim-link-1";
// Unlike AES-GCM, it needs no new key however long a link lasts.
constexpr const char* kSuite = "TLS_CHACHA20_POLY1305_SHA256";
constexpr std::array<uint8_t, 2> kSuiteNumber = {0x13, 0x03};

TlsSession& SessionOf(SSL* ssl) { return *static_cast<TlsSession*>(SSL_get_app_data(ssl)); }

// OpenSSL takes a pre-shared key in the form of a session to resume.
int GiveKey(SSL* ssl, SSL_SESSION** result) {
  const SiteKey& key = SessionOf(ssl).key;
  std::unique_ptr<SSL_SESSION, FreeWith<SSL_SESSION_free>> session(SSL_SESSION_new());
  if (!session || SSL_SESSION_set1_master_key(session.get(), key.data(), key.size()) != 1 ||
      SSL_SESSION_set_cipher(session.get(), SSL_CIPHER_find(ssl, kSuiteNumber.data())) != 1 ||
      SSL_SESSION_set_protocol_version(session.get(), TLS1_3_VERSION) != 1)
    return 0;
  *result = session.release();
  return 1;
}

int OfferKey(SSL* ssl, const EVP_MD* /*hash*/, const uint8_t** identity, size_t* size,
             SSL_SESSION** result) {
  const std::string& text = SessionOf(ssl).identity;
  *identity = reinterpret_cast<const uint8_t*>(text.data());
  *size = text.size();
  return GiveKey(ssl, result);
}

int FindKey(SSL* ssl, const uint8_t* identity, size_t size, SSL_SESSION** result) {
  TlsSession& session = SessionOf(ssl);
  const auto refuse = [&](const char* why) {
    session.refusal = why;
    return 0;
  };
  const std::vector<absl::string_view> words = absl::StrSplit(
      absl::string_view(reinterpret_cast<const char*>(identity), size), absl::MaxSplits(' ', 2));
  if (words.size() != 3 || words[0] != kLinkVersion)
    return refuse("it is no agent, or one of another version");
  const SiteKeys& keys = static_cast<Tls*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl)))->keys;
  const auto key =
      std::ranges::find_if(keys, [&](const SiteKey& one) { return KeyName(one) == words[1]; });
  if (key == keys.end()) return refuse("it has another key; give both nodes the same file");
  if (words[2] != session.address)
    return refuse("it called another address; there must be no NAT or proxy between agents");
  session.key = *key;
  return GiveKey(ssl, result);
}

}  // namespace

Tls::Tls(SiteKeys keys) : keys(std::move(keys)), context_(SSL_CTX_new(TLS_method())) {
  SSL_CTX* const context = context_.get();
  if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context, kSuite) != 1 ||
      SSL_CTX_set1_groups_list(context, "X25519") != 1)
    throw std::runtime_error("OpenSSL has no TLS 1.3 with ChaCha20 and X25519");
  SSL_CTX_set_app_data(context, this);
  SSL_CTX_set_psk_use_session_callback(context, OfferKey);
  SSL_CTX_set_psk_find_session_callback(context, FindKey);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_clear_options(context, SSL_OP_ENABLE_MIDDLEBOX_COMPAT | SSL_OP_ALLOW_NO_DHE_KEX);
  // A frame says where it ends.
  SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS | SSL_MODE_ENABLE_PARTIAL_WRITE |
                                SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
  // Or each record would take two reads.
  SSL_CTX_set_read_ahead(context, 1);
}

std::unique_ptr<TlsSession> Tls::NewSession(Role role, int socket, std::string address) {
  auto session = std::make_unique<TlsSession>();
  session->ssl.reset(SSL_new(context_.get()));
  session->address = std::move(address);
  SSL* const ssl = session->ssl.get();
  if (ssl == nullptr || SSL_set_fd(ssl, socket) != 1 || SSL_set_app_data(ssl, session.get()) != 1)
    return nullptr;
  if (role == Role::kListener) {
    SSL_set_accept_state(ssl);
    return session;
  }
  SSL_set_connect_state(ssl);
  // No authority is trusted, so a listener that shows a certificate in place of the key fails.
  SSL_set_verify(ssl, SSL_VERIFY_PEER, nullptr);
  session->key = keys.front();
  session->identity = absl::StrCat(kLinkVersion, " ", KeyName(session->key), " ", session->address);
  return session;
}

}  // namespace rdmashim::agent
