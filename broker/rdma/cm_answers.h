// With an rdma_cm event, the shim gets the answers that librdmacm always asks for next. Only a
// command or another event changes what the kernel would say, and either takes them back.
#pragma once

#include <array>
#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "base/mutex.h"
#include "broker/rdma/objects/cm_channel.h"
#include "broker/session/session.h"

namespace rdmashim::broker {

// Those that follow an event of this type, with the sizes that librdmacm gives.
std::span<const CmQuestion> QuestionsAfter(uint32_t event);

// For a whole sandbox, as several of its processes may have one channel. Thread-safe.
class GivenCmAnswers {
 public:
  // Returns whether it has filled in the response.
  using Ask = absl::FunctionRef<bool(const CmQuestion&, std::span<std::byte> response)>;
  struct Asker {
    const std::shared_ptr<Session>& session;
    int fd;
    uint8_t tag;
  };

  // Gives nothing if the id's answers are taken back meanwhile.
  void Give(const Asker& asker, uint32_t id, std::span<const CmQuestion> questions, Ask ask);
  // This must follow whatever has changed the id.
  void TakeBack(uint32_t id);
  void TakeBackAll();

 private:
  static constexpr size_t kPlaces = protocol::CmAnswers::kPlaces;

  struct Place {
    uint64_t version = 0;
    std::weak_ptr<Session> holder;
  };

  // Returns the place's new version.
  uint64_t Clear(size_t place);

  Mutex<LockRank::kCmAnswers> mutex_;
  uint64_t last_version_ ABSL_GUARDED_BY(mutex_) = 0;
  std::array<Place, kPlaces> places_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmashim::broker
