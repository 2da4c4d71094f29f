#pragma once

#include <cstdint>

#include "libshim/process.h"
#include "protocol/call.h"
#include "verbs/request.h"

namespace rdmashim::shim {

// One of the process's slots, held for one command.
class Slot {
 public:
  // Waits if all are in use.
  explicit Slot(Process& process);
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;
  ~Slot();

  [[nodiscard]] protocol::Slot& mailbox() const { return process_.mailbox.load()->slots[index_]; }

  // The shim's own verdict, which saves a program that keeps asking its round trips. The first few
  // refusals under each rule, and then ever fewer, are left to the broker, which explains and
  // counts them. Returns 0, or the refusal.
  [[nodiscard]] Result CheckEarly(const verbs::Request& request) const;
  // Most programs are never refused, so CheckEarly begins only once this has seen a refusal.
  void NoteFailure(const verbs::Request& request) const;

  // For a request that does not decode: has the broker say why, and returns the error.
  Result SendUndecodable(protocol::Op op, int fd, const verbs::Request& request,
                         const verbs::DecodeError& error);

  // Calls the broker, and shows the message that it leaves.
  Result Send(protocol::Op op, int fd, uint64_t operand = 0,
              uint32_t request = protocol::kCallRequest);

  // The same for Op::kVerbs or Op::kCm, which the broker's poller may answer with no trip.
  Result Post(protocol::Op op, int fd, uint64_t operand);

  // To the broker, since the slot was taken.
  [[nodiscard]] unsigned trips() const { return trips_; }

  // Passes fds to the broker for the next call. Any may be -1.
  Result PassFds(std::initializer_list<int> fds);

  // Where the output attributes of a sealed request go.
  [[nodiscard]] std::byte* tail() const;

  // Makes the real ioctl, on the request as the broker will have sealed it.
  Result SendSealed(int fd, const verbs::Request& request);
  // The same, for an NVIDIA escape's argument.
  Result SendGpuSealed(int fd, uint32_t request);

 private:
  bool TryTake(pid_t reader);
  // Makes the call that has the slot's present sequence number.
  Result MakeTrip(protocol::Op op, int fd, uint64_t operand, uint32_t request);
  // -EINTR if the call must be made after all.
  [[nodiscard]] Result AwaitPoller(protocol::Op op, int fd) const;
  void BeginCall() const;
  void ShowMessage() const;
  Result SendWithMaps(protocol::Op op, int fd, uint64_t address, uint32_t request);
  Result SendFromWindow(protocol::Op op, int fd, uint64_t address, uint32_t request);

  Process& process_;
  const pid_t thread_;
  size_t index_ = 0;
  unsigned trips_ = 0;
};

}  // namespace rdmashim::shim
