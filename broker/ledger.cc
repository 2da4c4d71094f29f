#include "broker/ledger.h"

#include <poll.h>

#include <algorithm>

#include "broker/caller.h"

namespace rdmashim::broker {
namespace {

using verbs::Resource;

// The kernel's object type for each resource that it lists.
constexpr std::array<std::pair<Resource, uint16_t>, 1> kObjects = {{
    {Resource::kPd, UVERBS_OBJECT_PD},
}};

// How many closed files without a context the ledger holds on to.
constexpr size_t kMostKept = 256;

size_t Index(Resource resource) { return static_cast<size_t>(resource); }

uint16_t ObjectOf(Resource resource) {
  return std::ranges::find(kObjects, resource, &std::pair<Resource, uint16_t>::first)->second;
}

bool HasEnded(const UniqueFd& channel) {
  pollfd state{.fd = channel.get(), .events = 0, .revents = 0};
  return poll(&state, 1, 0) == 1 && (state.revents & POLLERR) != 0;
}

}  // namespace

Ledger::Ledger(const policy::Limits& limits)
    : limits_(limits),
      active_(std::ranges::any_of(limits, [](const auto& limit) { return limit.has_value(); })) {}

void Ledger::Watch(const SharedFd& fd, uint32_t driver) {
  if (!active_) return;
  const std::lock_guard lock(mutex_);
  FindContext(files_.emplace_back(File{fd, driver}));
}

void Ledger::Unwatch(const SharedFd& fd) {
  if (!active_) return;
  std::vector<SharedFd> released;  // closed after the lock: tearing a context down takes time
  const std::lock_guard lock(mutex_);
  if (const auto file = std::ranges::find(files_, fd, &File::fd); file != files_.end()) {
    file->wanted = false;
  }
  ReapContexts();
  released = ReleaseUnwanted();
}

bool Ledger::Charge(Resource resource, Ticket call) {
  const std::optional<uint64_t>& most = limit(resource);
  if (!most) return true;
  const std::lock_guard lock(mutex_);
  uint64_t& used = used_[Index(resource)];
  if (used >= *most) {
    ReapContexts();
    Recount(resource);
  }
  if (used >= *most) return false;
  ++used;
  in_flight_.push_back({call, resource});
  return true;
}

void Ledger::Observe(Ticket call) {
  if (!active_) return;
  const std::lock_guard lock(mutex_);
  // By id, because a worker may come late to a notification that a signal has since superseded.
  std::erase_if(in_flight_, [&](const Grant& grant) {
    return grant.call.thread == call.thread && static_cast<int64_t>(call.id - grant.call.id) > 0;
  });
}

uint64_t Ledger::Epoch(Resource resource) {
  const std::lock_guard lock(mutex_);
  return epochs_[Index(resource)];
}

void Ledger::Subtract(Resource resource, uint64_t epoch) {
  const std::lock_guard lock(mutex_);
  // A recount in between may have missed the object already. If not, the next one will.
  if (epoch == epochs_[Index(resource)] && used_[Index(resource)] > 0) --used_[Index(resource)];
}

// Returns false if it cannot tell. Otherwise a null context means that the file holds no objects.
bool Ledger::FindContext(File& file) {
  if (file.context != nullptr) return true;
  const auto known = std::ranges::find_if(
      contexts_, [&](const Context& context) { return file.uverbs().Owns(context.channel.get()); });
  if (known != contexts_.end()) {
    file.context = &*known;
    known->at_least = {};  // objects can be destroyed again
    return true;
  }
  if (UniqueFd channel = file.uverbs().NewChannel()) {
    file.context = &contexts_.emplace_back(Context{std::move(channel)});
    return true;
  }
  return errno == EINVAL || errno == EIO;  // no context yet, or no device any more
}

std::vector<SharedFd> Ledger::ReleaseUnwanted() {
  std::vector<SharedFd> released;
  size_t kept = 0;
  // Newest first, so that the oldest are the ones given up.
  for (auto file = files_.end(); file != files_.begin();) {
    if ((--file)->wanted) continue;
    FindContext(*file);
    if (file->context == nullptr && ++kept <= kMostKept) continue;
    if (file->context == nullptr) {
      blind_ = true;
    } else if (std::ranges::count(files_, file->context, &File::context) == 1) {
      for (const auto& [resource, object] : kObjects) {
        if (!limit(resource)) continue;
        const Result count = std::max<Result>(file->uverbs().Count(object), 0);
        file->context->at_least[Index(resource)] = static_cast<uint64_t>(count);
      }
    }
    released.push_back(std::move(file->fd));
    file = files_.erase(file);
  }
  return released;
}

void Ledger::ReapContexts() {
  std::erase_if(contexts_, [&](const Context& context) {
    if (!HasEnded(context.channel)) return false;
    for (size_t i = 0; i < kResources; ++i) used_[i] -= std::min(used_[i], context.at_least[i]);
    for (File& file : files_) {
      if (file.context == &context) file.context = nullptr;
    }
    return true;
  });
}

void Ledger::Recount(Resource resource) {
  if (blind_) return;
  // Before the lists are read: a grant that is over by now has its object on one of them.
  std::erase_if(in_flight_, [](const Grant& grant) { return IsGone(grant.call.thread); });
  auto total = static_cast<uint64_t>(std::ranges::count(in_flight_, resource, &Grant::resource));

  for (File& file : files_) {
    if (!FindContext(file)) return;
  }
  for (const Context& context : contexts_) {
    // A context that the program claims to have closed, and has not, could hold anything.
    const auto file = std::ranges::find(files_, &context, &File::context);
    if (file == files_.end()) return;
    const Result count = file->uverbs().Count(ObjectOf(resource));
    if (count < 0 || count >= Uverbs::kFullList) return;
    total += static_cast<uint64_t>(count);
  }
  used_[Index(resource)] = std::min(used_[Index(resource)], total);
  ++epochs_[Index(resource)];
}

}  // namespace rdmashim::broker
