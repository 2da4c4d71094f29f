// TLS 1.3 with the site's key as an external pre-shared key, and X25519 for forward secrecy. There
// are no certificates, tickets or early data.
#pragma once

#include <openssl/ssl.h>

#include <memory>
#include <string>

#include "agent/link/keys.h"

namespace rdmashim::agent {

template <auto kFree>
struct FreeWith {
  void operator()(auto* object) const { kFree(object); }
};

// One end of one connection.
struct TlsSession {
  // The other end's first message was made with the key. That may have been a recording, until the
  // handshake has ended too.
  [[nodiscard]] bool HasSeenKey() const { return SSL_session_reused(ssl.get()) == 1; }

  std::unique_ptr<SSL, FreeWith<SSL_free>> ssl;
  // Of the end that listens. Both ends must agree on it. Otherwise a user who took a stopped
  // agent's port could pass its calls on to another node's agent.
  std::string address;
  SiteKey key{};
  std::string identity{};
  const char* refusal = nullptr;  // why this end did not take the caller's identity
};

class Tls {
 public:
  enum class Role : uint8_t { kCaller, kListener };

  // Throws std::runtime_error if OpenSSL lacks what it needs.
  explicit Tls(SiteKeys keys);
  Tls(const Tls&) = delete;
  Tls& operator=(const Tls&) = delete;

  // The socket stays the caller's. Null if there is no memory.
  std::unique_ptr<TlsSession> NewSession(Role role, int socket, std::string address);

  SiteKeys keys;

 private:
  std::unique_ptr<SSL_CTX, FreeWith<SSL_CTX_free>> context_;
};

}  // namespace rdmashim::agent
