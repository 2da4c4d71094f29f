#include "broker/contexts.h"

#include <poll.h>

#include <algorithm>

namespace rdmashim::broker {
namespace {

// How many closed files without a context are held on to.
constexpr size_t kMostKept = 256;

}  // namespace

void Contexts::Watch(const SharedFd& fd, uint32_t driver) { files_.push_back({fd, driver}); }

std::vector<SharedFd> Contexts::Unwatch(const SharedFd& fd) {
  Reap();
  std::vector<SharedFd> released;
  size_t kept = 0;
  // Newest first, so that the oldest are the ones given up.
  for (auto file = files_.end(); file != files_.begin();) {
    if ((--file)->fd == fd) file->wanted = false;
    if (file->wanted) continue;
    FindContext(*file);
    if (file->context == nullptr && ++kept <= kMostKept) continue;
    blind_ |= file->context == nullptr;
    released.push_back(std::move(file->fd));
    file = files_.erase(file);
  }
  return released;
}

std::optional<uint64_t> Contexts::Count() {
  Reap();
  if (blind_ || !std::ranges::all_of(files_, [this](File& file) { return FindContext(file); })) {
    return std::nullopt;
  }
  return channels_.size();
}

std::optional<std::vector<Uverbs>> Contexts::Files() {
  if (!Count()) return std::nullopt;
  std::vector<Uverbs> files;
  for (const UniqueFd& channel : channels_) {
    const auto file = std::ranges::find(files_, &channel, &File::context);
    if (file == files_.end()) return std::nullopt;
    files.push_back(file->uverbs());
  }
  return files;
}

// Returns false if it cannot tell. Otherwise a null context means that the file holds no objects.
bool Contexts::FindContext(File& file) {
  if (file.context != nullptr) return true;
  const auto known = std::ranges::find_if(
      channels_, [&](const UniqueFd& channel) { return file.uverbs().Owns(channel.get()); });
  if (known != channels_.end()) {
    file.context = &*known;
    return true;
  }
  if (UniqueFd channel = file.uverbs().NewChannel()) {
    file.context = &channels_.emplace_back(std::move(channel));
    return true;
  }
  return errno == EINVAL || errno == EIO;  // no context yet, or no device any more
}

void Contexts::Reap() {
  channels_.remove_if([this](const UniqueFd& channel) {
    pollfd state{.fd = channel.get(), .events = 0, .revents = 0};
    if (poll(&state, 1, 0) != 1 || (state.revents & POLLERR) == 0) return false;
    for (File& file : files_) {
      if (file.context == &channel) file.context = nullptr;
    }
    return true;
  });
}

}  // namespace rdmashim::broker
