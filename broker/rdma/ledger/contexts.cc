#include "broker/rdma/ledger/contexts.h"

#include <sys/inotify.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "base/poll_now.h"

namespace rdmashim::broker {
namespace {

// How many closed files without a context are held on to.
constexpr size_t kMostKept = 256;

bool AddTo(int epoll, int fd, uint32_t events) {
  epoll_event event{.events = events, .data = {}};
  return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) == 0;
}

}  // namespace

bool Contexts::TakeEvents() {
  std::array<epoll_event, 64> events;
  epoll_wait(events_.get(), events.data(), events.size(), 0);
  std::array<std::byte, 4096> changes;
  return node_events_ && read(node_events_.get(), changes.data(), changes.size()) > 0;
}

// The kernel unlinks a device's node before it waits for the device's files to be closed. Returns
// false if it has done so, or if that would go unnoticed.
bool Contexts::WatchNode(const File& file) {
  if (!node_events_) {
    UniqueFd made(inotify_init1(IN_NONBLOCK | IN_CLOEXEC));
    if (!made || !AddTo(events_.get(), made.get(), EPOLLIN)) return false;
    node_events_ = std::move(made);
  }
  const std::string link = absl::StrCat("/proc/self/fd/", file.fd->get());
  struct stat node {};
  return inotify_add_watch(node_events_.get(), link.c_str(), IN_ATTRIB) >= 0 &&
         fstat(file.fd->get(), &node) == 0 && node.st_nlink != 0;
}

void Contexts::Watch(const SharedFd& fd, uint32_t driver) {
  FindContext(files_.emplace_back(File{fd, driver}));
}

std::vector<Contexts::Released> Contexts::Unwatch(const SharedFd& fd, uint64_t in_flight) {
  Reap();
  std::vector<Released> released;
  size_t kept = 0;
  // Newest first, so that the oldest are the ones given up.
  for (auto file = files_.end(); file != files_.begin();) {
    if ((--file)->fd == fd) file->wanted = false;
    if (file->wanted) continue;
    FindContext(*file);
    if (file->context == nullptr && ++kept <= kMostKept && WatchNode(*file)) continue;
    // Until this first drop every file was watched, so a context that was allowed and is not found
    // was never made. Left in the figure, those failures would prevent every later count.
    if (file->context == nullptr && !std::exchange(lost_track_, true) && FindAllContexts()) {
      unseen_contexts_ = in_flight;
    }
    released.push_back({file->Hold(), nullptr});
    if (file->context != nullptr &&
        std::ranges::count(files_, file->context, &File::context) == 1) {
      file->context->refund = released.back().refund = std::make_shared<std::function<void()>>();
    }
    file = files_.erase(file);
  }
  return released;
}

std::optional<uint64_t> Contexts::Count() {
  if (!FindAllContexts() || (lost_track_ && unseen_contexts_ > 0)) return std::nullopt;
  return contexts_.size();
}

std::optional<std::vector<ContextFile>> Contexts::Files() {
  if (!Count()) return std::nullopt;
  std::vector<ContextFile> files = OneFileEach();
  return files.size() == contexts_.size() ? std::optional(std::move(files)) : std::nullopt;
}

std::vector<ContextFile> Contexts::ReachableFiles() {
  for (File& file : files_) FindContext(file);
  return OneFileEach();
}

std::vector<ContextFile> Contexts::OneFileEach() const {
  std::vector<ContextFile> files;
  for (const Context& context : contexts_) {
    const auto file = std::ranges::find(files_, &context, &File::context);
    if (file != files_.end()) files.push_back(file->Hold());
  }
  return files;
}

Contexts::File* Contexts::WithContext(int fd) {
  const auto file = std::ranges::find(files_, fd, [](const File& one) { return one.fd->get(); });
  return file != files_.end() && FindContext(*file) && file->context != nullptr ? &*file : nullptr;
}

ContextFile Contexts::FileOf(const Uverbs& file) {
  const File* const found = WithContext(file.fd);
  return found == nullptr ? ContextFile{file, nullptr, -1} : found->Hold();
}

SharedFd Contexts::ChannelOf(const SharedFd& fd) {
  const File* const found = WithContext(fd->get());
  return found == nullptr ? nullptr : found->context->channel;
}

std::vector<LiveContext> Contexts::All() {
  Reap();
  for (File& file : files_) FindContext(file);
  std::vector<LiveContext> all;
  for (const Context& context : contexts_) {
    const auto file = std::ranges::find(files_, &context, &File::context);
    all.push_back({context.channel, file == files_.end() ? nullptr : file->fd});
  }
  return all;
}

DevxObjects* Contexts::DevxOf(const Uverbs& file) {
  const File* const found = WithContext(file.fd);
  return found == nullptr ? nullptr : &found->context->devx;
}

void Contexts::NoteOutOfReach() {
  for (Context& context : contexts_)
    context.devx.was_out_of_reach |= std::ranges::count(files_, &context, &File::context) == 0;
}

uint64_t Contexts::DevxUsed(verbs::Resource resource) const {
  uint64_t used = 0;
  for (const Context& context : contexts_) used += context.devx.Used(resource);
  return used;
}

bool Contexts::FindAllContexts() {
  return std::ranges::all_of(files_, [this](File& file) { return FindContext(file); });
}

// Sets `file.context`, which stays null if the file has none. Returns false if that cannot be told.
bool Contexts::FindContext(File& file) {
  if (file.context != nullptr) return true;
  const auto known = std::ranges::find_if(contexts_, [&](const Context& context) {
    return file.uverbs().Owns(context.channel->get());
  });
  if (known != contexts_.end()) {
    file.context = &*known;
    known->refund = nullptr;  // its objects can be destroyed one by one again
    return true;
  }
  if (UniqueFd channel = file.uverbs().NewChannel()) {
    AddTo(events_.get(), channel.get(), EPOLLONESHOT);
    file.context =
        &contexts_.emplace_back(Context{std::make_shared<const UniqueFd>(std::move(channel))});
    file.context->devx.was_out_of_reach = lost_track_;
    if (unseen_contexts_ > 0) --unseen_contexts_;
    return true;
  }
  return errno == EINVAL || errno == EIO;  // no context yet, or no device any more
}

void Contexts::Reap() {
  contexts_.remove_if([this](const Context& context) {
    if ((PollNow(context.channel->get(), 0) & POLLERR) == 0) return false;
    if (context.refund && *context.refund) (*context.refund)();
    for (File& file : files_) {
      if (file.context == &context) file.context = nullptr;
    }
    return true;
  });
}

}  // namespace rdmashim::broker
