#include "broker/admin/control.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/capabilities.h"
#include "base/credentials.h"
#include "base/fd_passing.h"
#include "base/files.h"
#include "base/threads.h"
#include "broker/admin/change.h"
#include "broker/admin/status.h"
#include "control/outside_proof.h"

namespace rdmashim::broker {
namespace {

using Command = control::ControlRequest::Command;

struct Client {
  UniqueFd link;
  ucred peer;
  // Root with CAP_SYS_ADMIN, which no confined process has. Only root's broker can tell.
  bool is_admin;
};

// As many as can be, if that cannot be told.
int SeccompFilters(pid_t process) {
  const std::string status = ReadWholeFile(absl::StrCat("/proc/", process, "/status")).value_or("");
  constexpr std::string_view kField = "\nSeccomp_filters:";
  const size_t at = status.find(kField);
  return at == std::string::npos
             ? INT_MAX
             : static_cast<int>(strtol(&status[at + kField.size()], nullptr, 10));
}

class ControlServer : public std::enable_shared_from_this<ControlServer> {
 public:
  ControlServer(Sandbox& sandbox, UniqueFd server, bool takes_requests, uid_t user)
      : sandbox_(sandbox),
        server_(std::move(server)),
        takes_requests_(takes_requests),
        user_(user) {}

  void Await() {
    std::ignore = sandbox_.common().loop.Once(server_.get(), EPOLLIN, [self = shared_from_this()] {
      self->Accept();
      self->Await();
    });
  }

 private:
  void Accept() {
    // A client can queue a socket that lingers, and closing the link would wait for that.
    const Interrupter interrupter;
    const auto client = std::make_shared<Client>();
    client->link = UniqueFd(accept4(server_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!client->link) {
      usleep(10'000);  // out of fds, and the client still waits
      return;
    }
    client->peer = PeerOf(client->link.get());
    if (client->peer.uid != 0 && client->peer.uid != user_) return;
    const absl::StatusOr<Credentials> credentials = Credentials::Read(client->peer.pid);
    client->is_admin = client->peer.uid == 0 && credentials.ok() &&
                       (credentials->capabilities & CapabilityBit(CAP_SYS_ADMIN)) != 0;
    // A job's processes may have its user's id, and must keep neither root nor that user waiting.
    constexpr int kMostOfAKind = 16;
    std::atomic<int>& others = client->is_admin                                   ? admins_
                               : SeccompFilters(client->peer.pid) <= own_filters_ ? unconfined_
                                                                                  : confined_;
    const auto answer = [this, client, &others] {
      const absl::Cleanup leave = [&] { --others; };
      Answer(*client);
    };
    if ((++others > kMostOfAKind && !client->is_admin) || !StartDetached(answer)) {
      --others;
      control::SendAnswer(client->link,
                          absl::UnavailableError("it has too many callers; ask again, or as root"));
    }
  }

  void Answer(const Client& client) {
    control::LimitWaits(client.link);
    UniqueFd proof;
    const std::optional<control::ControlRequest> request =
        takes_requests_ ? control::ReceiveRequest(client.link, proof) : control::ControlRequest();
    if (!request) return;
    const bool is_outside = control::ProvesOutside(proof, sandbox_.id());
    const bool imposed = sandbox_.first()->start->grant.nodes.has_value();
    // Root in another tenant's container. The first release's command sends no proof, and may
    // still ask for the status of a user's own sandbox.
    const bool may_be_tenant =
        client.peer.uid == 0 && !client.is_admin && (imposed || (user_ != 0 && takes_requests_));
    if (may_be_tenant && !is_outside) return;

    absl::StatusOr<Json> answer;
    if (!request->Changes()) {
      answer = Report(*request);
    } else if (!is_outside) {
      answer = absl::PermissionDeniedError(
          "only a process outside every sandbox may change it; run this from a shell that is not "
          "confined");
    } else if (imposed && !client.is_admin) {
      answer = absl::PermissionDeniedError("the site imposed it, so only root may change it");
    } else {
      ++sandbox_.common().unanswered_changes;
      control::SendAnswer(client.link, Change(sandbox_, *request, client.peer, [&] {
                            return control::SendConfirmation(client.link);
                          }));
      --sandbox_.common().unanswered_changes;
      return;
    }
    control::SendAnswer(client.link, answer);
  }

  Json Report(const control::ControlRequest& request) {
    const absl::Duration interval = absl::Milliseconds(request.interval_ms);
    if (request.command == Command::kConnections) {
      Json answer = sandbox_.Owner();
      answer["connections"] = control::PackConnections(ConnectionsOf(sandbox_, interval));
      return answer;
    }
    if (request.command == Command::kStatus) return StatusOf(sandbox_);
    Json status = StatusOf(sandbox_);
    status["traffic"] = control::SumConnections(ConnectionsOf(sandbox_, interval));
    // By which `top` paces itself. This thread has done nothing else.
    timespec spent{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &spent);
    status["cost_us"] = absl::ToInt64Microseconds(absl::DurationFromTimespec(spent));
    return status;
  }

  Sandbox& sandbox_;
  const UniqueFd server_;
  const bool takes_requests_;
  const uid_t user_;
  const int own_filters_ = SeccompFilters(getpid());
  // The clients that are being answered.
  std::atomic<int> admins_ = 0;
  std::atomic<int> unconfined_ = 0;
  std::atomic<int> confined_ = 0;
};

}  // namespace

void ServeControl(Sandbox& sandbox, control::Servers servers, uid_t user) {
  for (auto [server, takes_requests] :
       {std::pair(&servers.status, false), {&servers.control, true}}) {
    if (!*server) continue;
    std::make_shared<ControlServer>(sandbox, std::move(*server), takes_requests, user)->Await();
  }
}

}  // namespace rdmashim::broker
