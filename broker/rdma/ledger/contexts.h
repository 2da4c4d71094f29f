// Every uverbs context that the sandbox may have, for the ledger to count in.
#pragma once

#include <sys/epoll.h>

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "base/unique_fd.h"
#include "broker/rdma/ledger/devx_objects.h"
#include "broker/rdma/uverbs/uverbs.h"

namespace rdmashim::broker {

using SharedFd = std::shared_ptr<const UniqueFd>;

// A context that is alive.
struct LiveContext {
  SharedFd channel;  // see Uverbs::NewChannel; its address names the context
  SharedFd fd;       // null if the program has said that it closed every file of it
};

// A file of a context, which this keeps open.
struct ContextFile : Uverbs {
  SharedFd held;
  int channel;  // -1 if the file has no context
};

// Not thread-safe.
class Contexts {
 public:
  struct Released {
    ContextFile file;
    // For a context's last file, a function for the caller to fill in. It is called when the
    // context has gone, unless the broker has had a file of the context again in between.
    std::shared_ptr<std::function<void()>> refund;
  };

  // An fd that is readable when a context has gone, or the node of a retained file has changed.
  // Either would keep a driver such as rxe from removing its device until Reap or Unwatch.
  [[nodiscard]] int events() const { return events_.get(); }
  // Returns whether a node has changed.
  bool TakeEvents();

  // Every uverbs file must be watched before the program gets it.
  void Watch(const SharedFd& fd, uint32_t driver);

  // The program has been allowed to make a context, on whichever file.
  void ExpectContext() { ++unseen_contexts_; }

  // Returns the files that can now be closed. A file with no context yet is held on to while
  // its device lasts: nothing would show when it is gone, and it pins nothing. `in_flight` is how
  // many commands that make a context have been allowed and may not have run yet.
  std::vector<Released> Unwatch(const SharedFd& fd, uint64_t in_flight);

  // Forgets, and refunds, the contexts that have gone.
  void Reap();

  // How many contexts are alive; nothing if that cannot be told.
  std::optional<uint64_t> Count();

  // A file of each live context; nothing if the program claims to have closed one of them.
  std::optional<std::vector<ContextFile>> Files();
  // A file of each live context for which the broker has one.
  std::vector<ContextFile> ReachableFiles();
  ContextFile FileOf(const Uverbs& file);

  // Null if the file is not watched, or has no context yet.
  SharedFd ChannelOf(const SharedFd& fd);
  std::vector<LiveContext> All();

  // Null if the file is not watched, or has no context.
  DevxObjects* DevxOf(const Uverbs& file);
  // Marks the DevxObjects of each context that has no file.
  void NoteOutOfReach();
  [[nodiscard]] uint64_t DevxUsed(verbs::Resource resource) const;

 private:
  struct Context {
    SharedFd channel;
    DevxObjects devx{};
    std::shared_ptr<std::function<void()>> refund{};
  };
  struct File {
    SharedFd fd;
    uint32_t driver;
    Context* context = nullptr;
    bool wanted = true;

    [[nodiscard]] Uverbs uverbs() const { return {fd->get(), driver}; }
    [[nodiscard]] ContextFile Hold() const {
      return {uverbs(), fd, context == nullptr ? -1 : context->channel->get()};
    }
  };

  File* WithContext(int fd);
  bool FindContext(File& file);
  [[nodiscard]] std::vector<ContextFile> OneFileEach() const;
  bool FindAllContexts();
  bool WatchNode(const File& file);

  const UniqueFd events_{epoll_create1(EPOLL_CLOEXEC)};
  UniqueFd node_events_;  // inotify, made when it is first needed, as a user has few
  std::list<File> files_;
  std::list<Context> contexts_;

  // Only so many closed files without a context are kept. A program that lied about the close can
  // still make a context on one that was dropped, where the broker cannot see it. A count would
  // miss that context and refund its objects, so there is no count while both of these are set.
  bool lost_track_ = false;       // such a file has been dropped
  uint64_t unseen_contexts_ = 0;  // allowed, and not found on any watched file
};

}  // namespace rdmashim::broker
