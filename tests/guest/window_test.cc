// The kernel executes the bytes that were vetted.
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/shm.h>

#include <algorithm>
#include <atomic>
#include <semaphore>
#include <thread>

#include "base/files.h"
#include "tests/guest/fixture.h"
#include "tests/guest/raw_client.h"
#include "tests/guest/rdma.h"
#include "tests/guest/requests.h"

namespace rdmashim::test {
namespace {

using protocol::kSealedBytes;
using protocol::kWindowBase;
using protocol::Op;
using testing::HasSubstr;

RDMASHIM_GUEST_SUITE(Window);
RDMASHIM_GUEST_SUITE(WindowRaces);
RDMASHIM_USER_SUITE(UserWindow);

constexpr const char* kReadOnlyPolicy = "rdma.remote_access = ['read']";

// Remote write without local write is something that the kernel refuses, with EINVAL. So that errno
// shows that the forbidden flag reached it.
struct Race {
  // On a busy host the two threads seldom run at once, so it goes on until each of the `awaited`
  // errnos has been seen, for a minute at most.
  Race(uint32_t& flags, const std::function<int()>& attempt,
       const std::vector<int>& awaited = {0, EACCES}) {
    std::atomic<bool> stop = false;
    std::thread flipper([&] {
      while (!stop) std::atomic_ref(flags).fetch_xor(IBV_ACCESS_REMOTE_WRITE);
    });
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    const int least = Rounds(2000, 10'000);
    const auto undecided = [&] {
      return std::ranges::any_of(awaited, [&](int error) { return results[error] == 0; }) &&
             std::chrono::steady_clock::now() < deadline;
    };
    for (; rounds < least || undecided(); ++rounds) ++results[attempt()];
    stop = true;
    flipper.join();
    std::cout << "allowed " << results[0] << ", refused " << results[EACCES]
              << ", reached the kernel " << results[EINVAL] << "\n";
  }

  void ExpectNoneReachedTheKernel() {
    EXPECT_EQ(results[0] + results[EACCES], rounds);
    EXPECT_GT(results[0], 0) << "the flag never flipped";
    EXPECT_GT(results[EACCES], 0) << "the flag never flipped";
  }

  int rounds = 0;
  std::map<int, int> results;  // by errno
};

void Prepare(RegMr& request, uint32_t pd) {
  static std::array<char, 64> buffer;
  request.command.start = request.command.hca_va = reinterpret_cast<uintptr_t>(buffer.data());
  request.command.length = buffer.size();
  request.command.pd_handle = pd;
}

TEST_P(WindowRaces, AThreadRewritingTheRequestNeverWins) {
  const Outcome outcome = NativeAndConfined(
      kReadOnlyPolicy,
      [](bool confined) {
        ibv_context* context = OpenDevice();
        RegMr request;
        Prepare(request, ibv_alloc_pd(context)->handle);
        uint32_t& flags = request.command.access_flags;
        const auto attempt = [&] {
          // Natively this is the guard: check the request, and then let the call go on.
          if (!confined && std::atomic_ref(flags).load() != 0) return EACCES;
          return ErrorOf(ioctl(context->cmd_fd, RDMA_VERBS_IOCTL, &request.ioctl));
        };
        if (confined) {
          Race(flags, attempt).ExpectNoneReachedTheKernel();
        } else {
          EXPECT_GT(Race(flags, attempt, {EINVAL}).results[EINVAL], 0);
        }
      },
      {.env = {"RDMASHIM_EARLY_CHECK=0", "RDMASHIM_LOG=error"}});
  std::cout << outcome.out;
}

uint32_t NewPd(RawClient& client, int fd) {
  const AllocPd request;
  EXPECT_EQ(client.Sealed(fd, request.ioctl), 0);
  return request.response.pd_handle;
}

TEST_P(WindowRaces, AThreadRewritingTheMailboxNeverWins) {
  const Outcome outcome = Confined(kReadOnlyPolicy, [] {
    RawClient client;
    client.MapSlot(0);
    const int fd = client.OpenContext(kNode0);
    RegMr request;
    Prepare(request, NewPd(client, fd));
    ASSERT_EQ(client.Sealed(fd, request.ioctl), 0);
    const uintptr_t address = client.Stage(request.ioctl);
    auto* staged =
        reinterpret_cast<ib_uverbs_reg_mr*>(&client.mail().request[request.ioctl.header.length]);
    Race(staged->access_flags, [&] {
      return static_cast<int>(-client.Call(Op::kSealed, fd, address));
    }).ExpectNoneReachedTheKernel();
  });
  std::cout << outcome.out;
}

TEST_P(Window, TheTailCannotOverrideOrAddWhatThePolicyReads) {
  Confined(kReadOnlyPolicy, [] {
    RawClient client;
    client.MapSlot(0);
    const int fd = client.OpenContext(kNode0);
    RegMr vetted;
    Prepare(vetted, NewPd(client, fd));
    uint64_t spare = 0;
    vetted.ioctl.Out(UVERBS_ATTR_UHW_OUT, spare);
    ASSERT_EQ(client.Sealed(fd, vetted.ioctl), 0);

    RegMr forged;
    Prepare(forged, vetted.command.pd_handle);
    forged.command.access_flags = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    const uintptr_t address = client.Stage(vetted.ioctl);
    // The tail's one whole place follows the end of the optional output.
    const auto forge = [&](uint16_t id) {
      ib_uverbs_attr attribute = forged.ioctl.attrs[1];
      attribute.attr_id = id;
      std::memcpy(reinterpret_cast<std::byte*>(client.tail() + 1) - offsetof(ib_uverbs_attr, flags),
                  &attribute, sizeof attribute);
      return client.Call(Op::kSealed, fd, address);
    };
    EXPECT_EQ(forge(UVERBS_ATTR_CORE_IN), -EINVAL);
    EXPECT_EQ(forge(UVERBS_ATTR_UHW_IN), -EINVAL);
    // The kernel does read that place: an attribute that it does not know fails differently.
    EXPECT_EQ(forge(20), -EPROTONOSUPPORT);
  });
}

// Each of these replaces or removes the mapping at the window's base, and returns an errno.
std::vector<std::pair<const char*, std::function<int()>>> Remappings() {
  void* const base = At(kWindowBase);
  const auto mapped = [](void* result) { return result == MAP_FAILED ? errno : 0; };
  const auto spare = [] {
    return mmap(nullptr, kSealedBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  };
  constexpr int kMove = MREMAP_MAYMOVE | MREMAP_FIXED;
  return {
      {"munmap", [=] { return ErrorOf(munmap(base, kSealedBytes)); }},
      {"munmap from below", [] { return ErrorOf(munmap(nullptr, kWindowBase + kSealedBytes)); }},
      {"MAP_FIXED",
       [=] {
         return mapped(
             mmap(base, kSealedBytes, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
       }},
      {"mremap away",
       [=] { return mapped(mremap(base, kSealedBytes, kSealedBytes, kMove, spare())); }},
      {"mremap onto",
       [=] { return mapped(mremap(spare(), kSealedBytes, kSealedBytes, kMove, base)); }},
      {"shmat",
       [=] {
         const int segment = shmget(IPC_PRIVATE, kSealedBytes, 0600);
         const int error = mapped(shmat(segment, base, SHM_REMAP));
         shmctl(segment, IPC_RMID, nullptr);
         return error;
       }},
      {"remap_file_pages", [=] { return ErrorOf(remap_file_pages(base, 4096, 0, 1, 0)); }},
      {"brk",
       [] {
         // Claims that the heap lies over the window, and shrinks it.
         prctl_mm_map map{};
         map.start_code = map.start_data = map.start_brk = kWindowBase;
         map.end_code = map.end_data = map.brk = kWindowBase + kSealedBytes;
         map.start_stack = map.arg_start = map.arg_end = map.env_start = map.env_end = map.brk;
         map.exe_fd = UINT32_MAX;
         EXPECT_EQ(prctl(PR_SET_MM, PR_SET_MM_MAP, &map, sizeof map, 0), 0);
         return ErrorOf(syscall(SYS_brk, kWindowBase));
       }},
  };
}

std::string FirstMapping() {
  const std::string maps = ReadFile("/proc/self/maps");
  return maps.substr(0, maps.find('\n'));
}

TEST_P(Window, CannotBeRemapped) {
  const Outcome outcome = NativeAndConfined("", [](bool confined) {
    for (const auto& [name, remap] : Remappings()) {
      InChild([&, &name = name, &remap = remap] {
        if (confined) {
          OpenDevice();
        } else {
          const int file = memfd_create("stand-in", 0);
          ASSERT_EQ(ftruncate(file, 2 * kSealedBytes), 0);
          ASSERT_EQ(mmap(At(kWindowBase), kSealedBytes, PROT_READ, MAP_SHARED | MAP_FIXED, file, 0),
                    At(kWindowBase));
        }
        const std::string before = FirstMapping();
        ASSERT_THAT(before, testing::StartsWith("00010000-"));
        EXPECT_EQ(remap(), confined ? EPERM : 0) << name;
        EXPECT_EQ(FirstMapping() == before, confined) << name;
      });
    }
  });
  // A munmap of null is taken for a probe.
  EXPECT_THAT(outcome.Messages(),
              testing::AllOf(testing::SizeIs(Remappings().size() - 1),
                             testing::Each(testing::HasSubstr("sealed window"))));
}

TEST_P(Window, CannotBeWritten) {
  Confined("", [] {
    const RawClient client;
    // The mailbox is the same kind of file without the seal.
    for (const int file : {client.mailbox_fd, client.window_fd}) {
      const bool sealed = file == client.window_fd;
      const auto expect = [&](bool worked, const char* what) { EXPECT_NE(worked, sealed) << what; };
      const int reopened = open(("/proc/self/fd/" + std::to_string(file)).c_str(), O_RDWR);
      void* view = mmap(nullptr, 4096, PROT_READ, MAP_SHARED, file, 0);
      expect(mmap(nullptr, 4096, PROT_WRITE, MAP_SHARED, reopened, 0) != MAP_FAILED, "mmap");
      expect(pwrite(reopened, "x", 1, 0) == 1, "pwrite");
      expect(fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4096) == 0, "punch");
      expect(madvise(view, 4096, MADV_REMOVE) == 0, "MADV_REMOVE");

      const auto faults = static_cast<int>(syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY));
      uffdio_api api{.api = UFFD_API, .features = 0, .ioctls = 0};
      ASSERT_EQ(ioctl(faults, UFFDIO_API, &api), 0);
      uffdio_register range{
          {reinterpret_cast<uintptr_t>(view), 4096}, UFFDIO_REGISTER_MODE_MISSING, 0};
      expect(ioctl(faults, UFFDIO_REGISTER, &range) == 0, "userfaultfd");
      close(faults);

      expect(mprotect(view, 4096, PROT_READ | PROT_WRITE) == 0, "mprotect");
      expect(pwrite(open("/proc/self/mem", O_RDWR), "x", 1, reinterpret_cast<off_t>(view)) == 1,
             "/proc/self/mem");
      EXPECT_EQ(ErrorOf(ftruncate(file, 0)), EPERM);  // which would make the broker fault
    }
  });
}

TEST_P(Window, CannotBeRegistered) {
  NativeAndConfined("", [](bool confined) {
    ibv_pd* pd = ibv_alloc_pd(OpenDevice());
    if (!confined) {
      ASSERT_EQ(mmap(At(kWindowBase), 8192, PROT_READ | PROT_WRITE,
                     MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
                At(kWindowBase));
    }
    EXPECT_EQ(ErrorOf(ibv_reg_mr(pd, At(kWindowBase + 100), 4096, 0)), confined ? EACCES : 0);
  });
}

// Tries a sealed call with something else than the window at its address, holding a ready request.
void ExpectForgeryRefused(RawClient& client, int fd, int flags, int file, off_t offset = 0) {
  void* const base = At(kWindowBase);
  ASSERT_EQ(mmap(base, kSealedBytes, PROT_READ, flags | MAP_FIXED_NOREPLACE, file, offset), base);
  EXPECT_EQ(client.Call(Op::kSealed, fd, client.Stage(GetContext().ioctl)), -EACCES);
  EXPECT_THAT(client.mail().message.data(), HasSubstr("not mapped"));
}

TEST_P(Window, MustBeTheBrokersOwnInTheCallersAddressSpace) {
  Confined("", [] {
    RawClient client;
    client.MapSlot(0);
    const int fd = client.Open(kNode0);
    ASSERT_EQ(madvise(At(kWindowBase), kSealedBytes, MADV_DONTFORK), 0);
    const int lookalike = memfd_create("rdmashim-window", 0);
    ASSERT_EQ(ftruncate(lookalike, kSealedBytes), 0);

    InChild([&] { ExpectForgeryRefused(client, fd, MAP_PRIVATE | MAP_ANONYMOUS, -1); });
    InChild([&] { ExpectForgeryRefused(client, fd, MAP_SHARED, lookalike); });
    InChild([&] { ExpectForgeryRefused(client, fd, MAP_PRIVATE, client.window_fd); });
    InChild([&] { ExpectForgeryRefused(client, fd, MAP_SHARED, client.window_fd, kSealedBytes); });
    // The same call goes through where the window is.
    EXPECT_EQ(client.Call(Op::kSealed, fd, client.Stage(GetContext().ioctl)), 0);
  });
}

constexpr int kKeptMailbox = 100;
constexpr int kKeptDevice = 101;

// Makes sealed calls, calls `exec`, and in the new image forges the window.
void ExpectCheckedAfter(const std::function<void()>& prepare, const std::function<void()>& exec) {
  if (getenv("AFTER_EXEC") == nullptr) {
    prepare();
    RawClient client;
    client.MapSlot(0);
    dup2(client.OpenContext(kNode0), kKeptDevice);
    dup2(client.mailbox_fd, kKeptMailbox);
    unsetenv("LD_PRELOAD");  // so that nothing tells the broker of the exec
    exec();
  }
  RawClient client(kKeptMailbox);
  ExpectForgeryRefused(client, kKeptDevice, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

void ExecAgain() { ExecSelf("AFTER_EXEC"); }

TEST_P(Window, IsCheckedAgainAfterExec) {
  Confined("", [] { ExpectCheckedAfter([] {}, ExecAgain); });
  // With a second thread, the broker remembers where the window is.
  Confined("", [] { ExpectCheckedAfter([] { std::thread(pause).detach(); }, ExecAgain); });
  // That thread itself lives through an exec, under the id of the first.
  Confined("", [] {
    std::binary_semaphore go(0);
    const auto wait_and_exec = [&] {
      go.acquire();
      ExecAgain();
    };
    ExpectCheckedAfter([&] { std::thread(wait_and_exec).detach(); },
                       [&] {
                         go.release();
                         pause();
                       });
  });
}

// Why the broker opens maps afresh for each command of a process that has one thread. The thread's
// id stays, and any process that shared the old address space keeps that alive.
TEST_P(Window, AnOpenMapsFileStillShowsItAfterAnExec) {
  Confined("", [] {
    constexpr int kKeptMaps = 102;
    const auto share_and_exec = [] {
      dup2(open("/proc/self/maps", O_RDONLY), kKeptMaps);
      static std::array<std::byte, 1 << 16> stack;
      const auto linger = [](void* /*nothing*/) {
        syscall(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL);
        return static_cast<int>(syscall(SYS_ppoll, nullptr, 0, nullptr, nullptr));
      };
      ASSERT_GT(clone(linger, stack.end(), CLONE_VM | SIGCHLD, nullptr), 0);
      ExecAgain();
    };
    ExpectCheckedAfter([] {}, share_and_exec);
    std::array<char, 256> kept{};
    ASSERT_GT(read(kKeptMaps, kept.data(), kept.size() - 1), 0);
    EXPECT_THAT(kept.data(), HasSubstr("rdmashim-window"));
    EXPECT_THAT(FirstMapping(), testing::Not(HasSubstr("rdmashim-window")));
  });
}

// The broker may not read the maps of a process that is not dumpable, which shows when it looks.
TEST_P(UserWindow, IsRememberedForOneSlotOfOneProcessWhileAnotherThreadLives) {
  Confined("", [] {
    std::binary_semaphore end(0);
    std::thread other([&] { end.acquire(); });
    RawClient client;
    client.MapSlot(0);
    client.MapSlot(1);
    const int fd = client.OpenContext(kNode0);
    ASSERT_EQ(client.Call(Op::kDone, -1), 0);
    const auto attempt = [&] { return client.Sealed(fd, AllocPd().ioctl); };
    prctl(PR_SET_DUMPABLE, 0);
    InChild([&] { EXPECT_EQ(attempt(), -protocol::kAsksForMaps); });
    EXPECT_EQ(attempt(), 0);
    client.slot = 1;
    EXPECT_EQ(attempt(), -protocol::kAsksForMaps);
    client.slot = 0;
    end.release();
    other.join();
    EXPECT_TRUE(Eventually([] { return ListFolder("/proc/self/task").size() == 1; }));
    EXPECT_EQ(attempt(), -protocol::kAsksForMaps);
  });
}

TEST_P(Window, ASlotIsNotRewrittenWhileItsLastCallMayBeRunning) {
  Confined("", [] {
    RawClient client;
    client.MapSlot(0);
    const int fd = client.OpenContext(kNode0);
    const auto from_another_thread = [&](Op first = Op::kLookupNode) {
      long result = 0;
      std::thread([&] {
        client.Call(first, -1);
        result = client.Sealed(fd, AllocPd().ioctl);
      }).join();
      return result;
    };
    // Nothing has shown the broker that this thread's call is over, and no other thread can.
    EXPECT_EQ(from_another_thread(), -EBUSY);
    EXPECT_EQ(from_another_thread(Op::kDone), -EBUSY);
    EXPECT_EQ(client.Call(Op::kDone, -1), 0);
    EXPECT_EQ(from_another_thread(), 0);
    // That thread's death shows it too.
    EXPECT_TRUE(Eventually([&] { return client.Sealed(fd, AllocPd().ioctl) == 0; }));
  });
}

TEST_P(Window, ARequestRunsOnlyWhereItsRowSays) {
  Confined("", [] {
    RawClient client;
    client.MapSlot(0);
    const int fd = client.OpenContext(kNode0);
    RegMr registration;  // in the broker, it would pin the broker's memory
    Prepare(registration, NewPd(client, fd));
    EXPECT_EQ(client.InBroker(fd, registration.ioctl), -EACCES);
    // In the caller, the ledger would not see it.
    const Destroy destroy(UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY, NewPd(client, fd));
    EXPECT_EQ(client.Sealed(fd, destroy.ioctl), -EACCES);
    EXPECT_EQ(client.InBroker(fd, destroy.ioctl), 0);
    // A vetted request does not let an ioctl on other bytes go on.
    const AllocPd elsewhere;
    std::ignore = client.Stage(elsewhere.ioctl);
    EXPECT_EQ(client.Call(Op::kSealed, fd, reinterpret_cast<uintptr_t>(&elsewhere.ioctl)), -EACCES);
  });
}

}  // namespace
}  // namespace rdmashim::test
