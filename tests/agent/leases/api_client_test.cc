// The agent's HTTPS client, against a stand-in for the API server on the loopback address.
#include <gmock/gmock.h>
#include <httplib.h>

#include <filesystem>
#include <future>

#include "absl/time/clock.h"
#include "agent/https/offloaded_api.h"
#include "agent/link/io_loop.h"
#include "base/capture.h"
#include "base/files.h"

namespace rdmashim::test {
namespace {

using httplib::Request;
using httplib::Response;
using nlohmann::json;
using testing::ElementsAre;

class ApiClient : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(mkdtemp(folder.data()), nullptr);
    MakeCertificate();
    ASSERT_TRUE(WritePrivateFile(folder + "/token", "first").ok());
    server.emplace((folder + "/ca.crt").c_str(), (folder + "/key").c_str());
    server->set_keep_alive_max_count(1000).set_keep_alive_timeout(1).set_tcp_nodelay(true);
    server->Get("/echo", [](const Request& request, Response& response) {
      response.body =
          json{{"port", request.remote_port}, {"token", request.get_header_value("Authorization")}}
              .dump();
    });
    client.emplace("127.0.0.1", server->bind_to_any_port("127.0.0.1"), folder);
  }

  void TearDown() override {
    client.reset();
    server->stop();
    if (thread.joinable()) thread.join();
    std::filesystem::remove_all(folder);
  }

  void MakeCertificate() const {
    ASSERT_EQ(Capture({"openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj",
                       "/CN=api", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout",
                       folder + "/key", "-out", folder + "/ca.crt"},
                      absl::Minutes(1))
                  .status,
              0);
  }

  void Serve() {
    thread = std::thread([this] { server->listen_after_bind(); });
    while (!server->is_running()) absl::SleepFor(absl::Milliseconds(1));
  }

  std::string folder = testing::TempDir() + "api-XXXXXX";
  std::optional<httplib::SSLServer> server;
  std::optional<agent::ApiClient> client;
  std::thread thread;
};

TEST_F(ApiClient, KeepsItsConnectionAndFollowsTheToken) {
  Serve();
  const json first = client->Get("/echo").value();
  EXPECT_EQ(first["token"], "Bearer first");
  ASSERT_TRUE(WritePrivateFile(folder + "/token", "second\n").ok());
  EXPECT_EQ(client->Get("/echo").value(),
            (json{{"port", first["port"]}, {"token", "Bearer second"}}));
  absl::SleepFor(absl::Milliseconds(1500));  // until the server has closed it
  EXPECT_NE(client->Get("/echo").value()["port"], first["port"]);
}

TEST_F(ApiClient, TrustsOnlyTheClustersCertificate) {
  Serve();
  MakeCertificate();
  EXPECT_TRUE(absl::IsUnavailable(client->Get("/echo").status()));
}

TEST_F(ApiClient, TakesOnlyTheServersOwnReasons) {
  server->Get("/refuse/(.*)", [](const Request& request, Response& response) {
    response.status = 404;
    response.body = json{{"reason", request.matches[1].str()}}.dump();
  });
  Serve();
  EXPECT_TRUE(absl::IsNotFound(client->Get("/refuse/NotFound").status()));
  EXPECT_TRUE(absl::IsAborted(client->Get("/refuse/Conflict").status()));
  EXPECT_TRUE(absl::IsAlreadyExists(client->Get("/refuse/AlreadyExists").status()));
  EXPECT_TRUE(absl::IsUnavailable(client->Get("/a-proxys-404").status()));
}

TEST_F(ApiClient, PausesWhenAskedTo) {
  server->Get("/busy", [calls = 0](const Request& /*request*/, Response& response) mutable {
    response.status = calls++ == 0 ? 429 : 200;
    response.set_header("Retry-After", "1");
    response.body = "{}";
  });
  Serve();
  const absl::Time began = absl::Now();
  EXPECT_TRUE(client->Get("/busy").ok());
  EXPECT_GE(absl::Now() - began, absl::Seconds(1));
}

TEST_F(ApiClient, GivesAWatchsEventsInOrderAndThenItsEnd) {
  server->Get("/watch", [](const Request& /*request*/, Response& response) {
    response.set_chunked_content_provider("application/json", [](size_t, httplib::DataSink& sink) {
      for (const std::string piece : {"{\"a\":", "1}\n[2]\n[", "3]\n"})
        sink.write(piece.data(), piece.size());
      sink.done();
      return true;
    });
  });
  Serve();
  const auto seen_at = [&](const std::string& path) {
    agent::IoLoop loop;
    agent::OffloadedApi api(loop, *client);
    std::vector<std::string> seen;
    const auto watch = api.Watch(path, {[&] { seen.emplace_back("opened"); },
                                        [&](const json& event) { seen.push_back(event.dump()); },
                                        [&](const absl::Status& status) {
                                          seen.push_back(absl::StatusCodeToString(status.code()));
                                          loop.Stop();
                                        }});
    loop.Run();
    return seen;
  };
  EXPECT_THAT(seen_at("/watch"), ElementsAre("opened", "{\"a\":1}", "[2]", "[3]", "OK"));
  EXPECT_THAT(seen_at("/missing"), ElementsAre("UNAVAILABLE"));
}

TEST_F(ApiClient, ClosesAWatchThatIsDropped) {
  std::promise<void> released;
  server->Get("/watch", [&](const Request& /*request*/, Response& response) {
    response.set_chunked_content_provider("application/json", [&](size_t, httplib::DataSink& sink) {
      sink.write("{}\n{}\n", 6);
      released.get_future().wait_for(std::chrono::minutes(1));
      return false;
    });
  });
  Serve();
  const absl::Time began = absl::Now();
  int calls = 0;
  {
    agent::IoLoop loop;
    agent::OffloadedApi api(loop, *client);
    std::shared_ptr<void> watch;
    const auto drop = [&](const auto& /*event or status*/) {
      ++calls;
      watch.reset();
      loop.After(absl::Milliseconds(200), [&] { loop.Stop(); });
    };
    watch = api.Watch("/watch", {[] {}, drop, drop});
    loop.Run();
  }  // which waits for the watch's thread
  EXPECT_LT(absl::Now() - began, absl::Seconds(30));
  EXPECT_EQ(calls, 1);
  released.set_value();
  server->stop();
  thread.join();
}

}  // namespace
}  // namespace rdmashim::test
