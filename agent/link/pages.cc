#include "agent/link/pages.h"

#include <asio/read_until.hpp>
#include <asio/write.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "agent/link/lobby.h"
#include "agent/link/sockets.h"
#include "base/status_macros.h"

namespace rdmashim::agent {
namespace {

struct Reader {
  Socket socket;
  asio::steady_timer timer;
  std::string from;
  std::string head{};
};
using Response = std::shared_ptr<const std::string>;

Response ResponseOf(const char* status, absl::string_view body) {
  return std::make_shared<std::string>(absl::StrCat(
      "HTTP/1.1 ", status, "\r\nContent-Type: text/plain; version=0.0.4\r\nContent-Length: ",
      body.size(), "\r\nConnection: close\r\n\r\n", body));
}

class AsioPageServer final : public PageServer {
 public:
  AsioPageServer(IoLoop& loop, Pages pages) : loop_(loop), pages_(std::move(pages)) {}

  absl::Status Start(const Endpoint& endpoint) {
    ASSIGN_OR_RETURN(acceptor_, Acceptor::Listen(loop_, endpoint,
                                                 std::bind_front(&AsioPageServer::Accept, this)));
    return absl::OkStatus();
  }

  [[nodiscard]] uint16_t port() const override { return acceptor_->port(); }

 private:
  void Accept(Socket socket, const std::string& from) {
    const auto reader = std::make_shared<Reader>(
        Reader{std::move(socket), asio::steady_timer(loop_.context()), from});
    if (Reader* const oldest = readers_.Enter(from, reader.get())) End(*oldest);
    Limit(reader);
    asio::async_read_until(reader->socket, asio::dynamic_buffer(reader->head, kMostRequestBytes),
                           "\r\n\r\n", [this, reader](const asio::error_code& error, size_t) {
                             error ? End(*reader) : Route(reader);
                           });
  }

  void Route(const std::shared_ptr<Reader>& reader) {
    const std::optional<std::string> path = PathOfRequest(reader->head);
    if (!path) return Respond(reader, ResponseOf("400 Bad Request", "only GET is served\n"));
    const auto page = pages_.find(*path);
    if (page == pages_.end()) return Respond(reader, ResponseOf("404 Not Found", ""));
    reader->timer.cancel();
    const auto [line, is_first] = waiting_.try_emplace(*path);
    std::erase_if(line->second, [](const auto& one) { return !one->socket.is_open(); });
    line->second.push_back(reader);
    if (!is_first) return;
    page->second([this, path = *path](const absl::StatusOr<std::string>& text) {
      const Response response =
          text.ok() ? ResponseOf("200 OK", *text)
                    : ResponseOf("503 Service Unavailable", text.status().message());
      const auto waited = waiting_.extract(path);
      for (const auto& one : waited.mapped()) Respond(one, response);
    });
  }

  void Respond(const std::shared_ptr<Reader>& reader, const Response& response) {
    Limit(reader);
    asio::async_write(reader->socket, asio::buffer(*response),
                      [this, reader, response](const asio::error_code&, size_t) { End(*reader); });
  }

  // The time that it has to send its request, and again to take the response.
  void Limit(const std::shared_ptr<Reader>& reader) {
    reader->timer.expires_after(std::chrono::seconds(10));
    reader->timer.async_wait([this, reader](const asio::error_code& cancelled) {
      if (!cancelled) End(*reader);
    });
  }

  void End(Reader& reader) {
    readers_.Leave(reader.from, &reader);
    asio::error_code ignored;
    std::ignore = reader.socket.close(ignored);
    reader.timer.cancel();
  }

  IoLoop& loop_;
  Pages pages_;
  std::shared_ptr<Acceptor> acceptor_;
  Lobby<Reader> readers_{kMostPageReaders, kMostPageReadersOfOneAddress};
  std::map<std::string, std::vector<std::shared_ptr<Reader>>> waiting_;  // by path
};

}  // namespace

std::optional<std::string> PathOfRequest(std::string_view head) {
  const std::vector<std::string> words =
      absl::StrSplit(std::string(head.substr(0, head.find('\r'))), absl::MaxSplits(' ', 2));
  if (words.size() != 3 || words[0] != "GET" || !words[2].starts_with("HTTP/1."))
    return std::nullopt;
  return words[1].substr(0, words[1].find('?'));
}

absl::StatusOr<std::unique_ptr<PageServer>> PageServer::Listen(IoLoop& loop,
                                                               const Endpoint& endpoint,
                                                               Pages pages) {
  auto server = std::make_unique<AsioPageServer>(loop, std::move(pages));
  RETURN_IF_ERROR(server->Start(endpoint));
  return server;
}

}  // namespace rdmashim::agent
