// crowd COMMANDS: has each of many threads in several processes send that many commands to the
// broker, through the shim's client. They end at /dev/null, so no device is needed.
// crowd 0: says how many processes the broker serves at once.
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <thread>
#include <vector>

#include "libshim/verbs_client.h"
#include "verbs/builder.h"

namespace rdmashim {
namespace {

// Every tenth asks for a right that the policy is to refuse.
void Send(long commands) {
  shim::DeviceFd device = {nullptr, open("/dev/null", O_WRONLY), {1, RDMA_DRIVER_RXE}};
  if (shim::Process::Attach(device.process) != 0) _exit(1);
  for (long i = 0; i < commands; ++i) {
    ib_uverbs_reg_mr command{};
    command.start = 1 << 30;
    command.access_flags = i % 10 == 0 ? verbs::kAccessRemoteWrite : 0;
    ib_uverbs_reg_mr_resp response{};
    auto request = verbs::Builder::Legacy(RDMA_DRIVER_RXE, IB_USER_VERBS_CMD_REG_MR);
    request.In(UVERBS_ATTR_CORE_IN, verbs::BytesOf(command)).Out(UVERBS_ATTR_CORE_OUT, response);
    if (shim::VerbsIoctl(device, &request) != (i % 10 == 0 ? -EACCES : -ENOTTY)) _exit(1);
  }
}

// They have all exited when this returns.
int CountSessions() {
  std::array<int, 2> answers{};
  if (pipe(answers.data()) != 0) return 1;
  int served = 0;
  std::vector<pid_t> children;
  for (Result result = 0; result == 0 && served < 3000; served += result == 0 ? 1 : 0) {
    if (children.emplace_back(fork()) == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      shim::Process* process = nullptr;
      result = shim::Process::Attach(process);
      _exit(write(answers[1], &result, sizeof result) < 0 ? 1 : pause());
    }
    if (children.back() < 0 || read(answers[0], &result, sizeof result) != sizeof result) return 1;
  }
  for (const pid_t child : children) kill(child, SIGKILL);
  while (wait(nullptr) > 0) {
  }
  printf("%d\n", served);
  return 0;
}

}  // namespace
}  // namespace rdmashim

int main(int argc, char** argv) {
  const long commands = argc == 2 ? strtol(argv[1], nullptr, 10) : 0;
  if (commands == 0) return rdmashim::CountSessions();
  for (int process = 0; process < 5; ++process) {
    if (fork() != 0) continue;
    std::vector<std::jthread> threads;
    while (threads.size() < 40) threads.emplace_back(rdmashim::Send, commands);
    threads.clear();
    _exit(0);
  }
  int failures = 0;
  for (int status = 0; wait(&status) > 0;) failures += status == 0 ? 0 : 1;
  return failures;
}
