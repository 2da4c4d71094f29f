#include "oci/state.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/fd_passing.h"
#include "base/fingerprint.h"
#include "oci/daemon.h"
#include "sandbox/enter.h"

namespace rdmashim::oci {
namespace {

constexpr const char* kStateRoot = "/run/rdmashim";

std::string PrefixOf(const std::string& id) {
  return absl::StrFormat("%016x-", Fingerprint(id.data(), id.size()));
}

UniqueFd OpenFolder(const std::string& folder) {
  return UniqueFd(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

}  // namespace

// Both folders have mode 0711, or a container with a user namespace could not reach its mounts.
absl::StatusOr<std::string> MakeStateFolder(const std::string& id, const std::string& root,
                                            UniqueFd& lock) {
  std::string folder = absl::StrCat(kStateRoot, "/", PrefixOf(id), "XXXXXX");
  if ((mkdir(kStateRoot, 0711) == 0 || errno == EEXIST) && mkdtemp(folder.data()) != nullptr) {
    lock = OpenFolder(folder);
  }
  if (!lock || fchmod(lock.get(), 0711) != 0 || flock(lock.get(), LOCK_EX) != 0) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot make a folder in ", kStateRoot));
  }
  if (absl::Status status = WriteJson(folder + "/root", root); !status.ok()) return status;
  return folder;
}

std::vector<std::string> StateFolders(const std::string& id) {
  std::vector<std::string> folders;
  for (const std::string& name : ListFolder(kStateRoot)) {
    if (name.starts_with(PrefixOf(id))) folders.push_back(absl::StrCat(kStateRoot, "/", name));
  }
  return folders;
}

void RemoveStaleFolders(const std::string& id, const std::string& root) {
  for (const std::string& folder : StateFolders(id)) {
    if (ReadAttribute(folder + "/root") == nlohmann::json(root).dump() &&
        flock(OpenFolder(folder).get(), LOCK_EX | LOCK_NB) == 0) {
      RemoveStateFolder(folder);
    }
  }
}

void RemoveStateFolder(const std::string& folder) {
  const UniqueFd lock = OpenFolder(folder);
  for (int waits = 0; lock && waits < 500 && flock(lock.get(), LOCK_EX | LOCK_NB) != 0; ++waits) {
    usleep(10'000);
  }
  const pid_t broker = PeerOf(ContainerSocket(folder, SocketEnd::kConnected).get()).pid;
  if (broker > 0) kill(broker, SIGKILL);
  std::error_code ignored;
  std::filesystem::remove_all(folder, ignored);
}

absl::Status WriteJson(const std::string& path, const nlohmann::json& json) {
  const std::string text = json.dump();
  const UniqueFd file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  errno = file ? ENOSPC : errno;
  if (file && write(file.get(), text.data(), text.size()) == std::ssize(text)) {
    return absl::OkStatus();
  }
  return absl::ErrnoToStatus(errno, "cannot write " + path);
}

absl::Status JoinContainer(const UniqueFd& broker) {
  const auto dead = [] {
    return absl::UnavailableError("the container's broker does not answer; restart the container");
  };
  const timeval timeout = {30, 0};
  setsockopt(broker.get(), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
  const ContainerRequest request = {ContainerRequest::Kind::kJoin};
  protocol::Confinement confinement{};
  UniqueFd none;
  if (!SendWithFd(broker.get(), &request, sizeof request, -1) ||
      !ReceiveWithFd(broker.get(), &confinement, sizeof confinement, none)) {
    return dead();
  }
  verbs::Text error;
  const UniqueFd listener = sandbox::InstallFilter(confinement, error);
  if (!listener) return absl::FailedPreconditionError(error.c_str());
  char byte = 0;
  const bool served = SendWithFd(broker.get(), &byte, 1, listener.get()) &&
                      ReceiveWithFd(broker.get(), &byte, 1, none);
  return served ? absl::OkStatus() : dead();
}

}  // namespace rdmashim::oci
