// What the rdmashim command and a broker say to each other. Each broker listens on two abstract
// Unix sockets, which leave nothing behind. On the status socket, which every release has, it sends
// one JSON object to each client. On the control socket it first reads a request.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "base/unique_fd.h"
#include "policy/policy_file.h"

namespace rdmashim::control {

// A socket's name is one of these, and then the sandbox's id.
inline constexpr std::string_view kStatusSocketPrefix = "rdmashim/";
inline constexpr std::string_view kControlSocketPrefix = "rdmashim-control/";

// How long either side waits for the other to move.
inline constexpr std::chrono::seconds kControlPatience{5};

struct ControlRequest {
  enum class Command : uint8_t { kStatus, kTraffic, kConnections, kApply, kCut };
  static constexpr uint32_t kLongestIntervalMs = 60'000;

  [[nodiscard]] bool Changes() const { return command >= Command::kApply; }

  Command command = Command::kStatus;  // kTraffic is kStatus with the sums of the connections
  uint32_t interval_ms = 0;            // over which rates are measured
  std::optional<policy::OwnPolicy> own{};
  std::vector<std::string> peers{};
  bool dry_run = false;
  bool keep = false;
};

struct Servers {
  UniqueFd control;
  UniqueFd status;
};

// A sandbox whose sockets cannot be made runs all the same, and is not listed.
Servers ListenAs(const std::string& sandbox_id);

// Empty if nobody listens, or takes the call in time.
UniqueFd ConnectTo(std::string_view prefix, const std::string& sandbox_id);

// Makes each read and write give up after kControlPatience.
void LimitWaits(const UniqueFd& link);

// A request is a byte that may carry a proof (see outside_proof.h), and then these bytes.
std::string EncodeRequest(const ControlRequest& request);
// Makes only system calls. `proof` may be -1.
void SendRequest(const UniqueFd& link, const std::string& encoded, int proof);
// Nothing if it is malformed, or of another version.
std::optional<ControlRequest> ReceiveRequest(const UniqueFd& link, UniqueFd& proof);

// Before a change, the broker sends a space. It goes on only if that could be sent. So a caller
// that gives up can tell for certain whether anything has changed.
bool SendConfirmation(const UniqueFd& link);
// An error goes as an object with `error`.
void SendAnswer(const UniqueFd& link, const absl::StatusOr<Json>& answer);

// Adds to `text` until the other end has finished. Returns false if that takes too long, or if the
// text would grow past `most`.
bool ReadToEnd(const UniqueFd& link, std::chrono::milliseconds patience, size_t most,
               std::string& text);

}  // namespace rdmashim::control
