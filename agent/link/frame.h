// What travels inside a link's TLS: frames of a header and a body.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "agent/core/links.h"

namespace rdmashim::agent {

// The largest request or answer.
constexpr size_t MostBodyBytes(Service service) {
  return service == Service::kCommands ? 64 << 20 : 1 << 20;
}

struct Frame {
  // A ping asks whether the other end's loop still turns.
  enum class Kind : uint8_t { kCall, kAnswer, kPing, kPong, kCount };
  // The body's size in 4 bytes, the next three fields, a zero, and the id in 8. Little-endian.
  static constexpr size_t kHeaderBytes = 16;

  void AppendTo(std::string& bytes) const;

  Kind kind = Kind::kCall;
  Service service = Service::kPeers;
  absl::StatusCode code = absl::StatusCode::kOk;  // otherwise the body is an error's message
  uint64_t id = 0;                                // that the caller has given the call
  std::string_view body{};
};

// It keeps only the bytes that have come of a frame that is not whole yet.
class FrameReader {
 public:
  // Calls `take` with each frame that these bytes complete. After an error it is of no more use.
  absl::Status Feed(std::string_view bytes, absl::FunctionRef<void(const Frame&)> take);

 private:
  std::string partial_;
};

}  // namespace rdmashim::agent
