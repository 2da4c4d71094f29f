// The judging of one command: its needs, the first that the policy does not allow, and the record.
#pragma once

#include <functional>

#include <forward_list>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "broker/core/call.h"
#include "policy/need.h"
#include "verbs/request.h"

namespace rdmashim::broker {

class Vetting {
 public:
  using Decoder = verbs::DecodeError (*)(verbs::Bytes, verbs::Request&);

  // Copies the slot's request, decodes it, and applies the rules that need only its bytes. If they
  // allow it, returns what `serve` does. `device` is where the request is said to go, if known.
  static Result OfRequest(const Call& call, Decoder decode, const grant::GrantedDevice* device,
                          const std::function<Result(Vetting&)>& serve);

  // For what is no request, such as an open or an incoming connection.
  Vetting(const Call& call, std::string command, Json arguments);
  Vetting(const Vetting&) = delete;
  Vetting& operator=(const Vetting&) = delete;
  ~Vetting() = default;

  // Records the verdict, and leaves any message for the caller. Returns `result`, unless refused.
  Result Finish(Result result = 0);

  [[nodiscard]] const Call& call() const { return call_; }
  [[nodiscard]] const verbs::Request& request() const { return request_; }

  // Whether it is worth finding out what is needed under this rule.
  [[nodiscard]] bool Cares(policy::Key key) const;

  void Require(const policy::Need& need);
  // For what the grant decides, and not the policy alone.
  void Require(const policy::Need& need, bool allowed);
  // `probe`: the command only looks at the device.
  void RequireDevice(const grant::GrantedDevice& device, bool probe = false, int error = 0);

  // Refuses what breaks the protocol, whatever the policy. Returns -error.
  Result Reject(int error, std::string reason);
  // For an ioctl that did not come through the shim.
  Result RejectAsDirect();

  // In audit mode, only what no policy could allow is refused.
  [[nodiscard]] bool refused() const { return verdict_ == audit::Verdict::kRefused; }
  [[nodiscard]] Result refusal() const { return refused() ? -cause_.Error() : 0; }

  // Keeps its record apart from those of the same command with another number.
  void Distinguish(uint64_t number) { variant_ = number; }

  // Whether Finish will make a record, so that its arguments are worth working out.
  [[nodiscard]] bool recorded() const;
  void SetArguments(Json arguments) { arguments_ = std::move(arguments); }
  // No record is made: the caller has been told already, or will ask again.
  void Silence() { silent_ = true; }

 private:
  // For a device that outlives this.
  void RequireKept(const grant::GrantedDevice& device, bool probe, int error = 0);
  void Decode(Decoder decode);
  [[nodiscard]] audit::Event MakeEvent(const audit::Identity& who) const;

  const Call& call_;
  std::string command_;
  Json arguments_;
  std::vector<std::byte> bytes_;
  verbs::Request request_;
  bool decoded_ = false;
  const grant::GrantedDevice* device_ = nullptr;
  std::forward_list<grant::GrantedDevice> copies_;  // the needs point into these

  absl::InlinedVector<policy::Need, 8> needs_;
  audit::Verdict verdict_ = audit::Verdict::kAllowed;
  policy::Need cause_;
  std::string reason_;
  bool silent_ = false;
  uint64_t variant_ = 0;
};

}  // namespace rdmashim::broker
