// Collects the needs of a command, and judges them by the layers.
#pragma once

#include <cstdint>
#include <forward_list>
#include <span>
#include <string>

#include "absl/container/inlined_vector.h"
#include "base/result.h"
#include "policy/layers.h"
#include "policy/need.h"

namespace rdmashim::policy {

// What no policy can allow, such as a malformed request or a call that did not come from the shim.
struct Violation {
  int error;
  std::string reason;  // the cause and the remedy
};

// A command's needs, in the order in which they were found.
class Needs {
 public:
  Needs() {}  // NOLINT(modernize-use-equals-default): `{}` would zero the inline storage
  // It cannot be copied, as its needs may point into strings_.
  Needs(Needs&&) noexcept;

  // The need's strings must outlive this, unless it is added by AddCopy.
  void Add(const Need& need) { list_.push_back(need); }
  void AddCopy(Need need);
  // Adds the violation as a need under Key::kProtocol.
  void Add(Violation violation);
  void Append(Needs&& more) {
    if (failure_ == 0) failure_ = more.failure_;
    silent_ |= more.silent_;
    if (!more.list_.empty()) TakeList(more);
  }

  // Marks needs as probes: requests by which a library only tests for a feature.
  void MarkProbes() {
    for (Need& need : list_) need.probe = true;
  }
  void MarkProbes(Key key) {
    for (Need& need : list_) need.probe |= need.key == key;
  }
  // Judges the needs added so far by the layers in `judging` alone. No other layer can refuse them.
  void PutOnlyTo(const Layers& layers, LayerSet judging) {
    for (Need& need : list_) need.refused_by = layers.Refusing(need) & judging;
  }
  // The command must not run, and fails as the kernel would fail it. That is no refusal.
  void Fail(Result error) { failure_ = error; }
  // No record is to be made: the caller has been told already, or will ask again.
  void Silence() { silent_ = true; }

  [[nodiscard]] std::span<const Need> list() const { return list_; }
  [[nodiscard]] std::string_view violation() const { return violation_; }  // of the first Violation
  [[nodiscard]] Result failure() const { return failure_; }
  [[nodiscard]] bool silent() const { return silent_; }

 private:
  void TakeList(Needs& more);

  absl::InlinedVector<Need, 8> list_;
  std::forward_list<std::string> strings_;
  std::string_view violation_;  // points into strings_
  Result failure_ = 0;
  bool silent_ = false;
};

enum class Outcome : uint8_t { kAllowed, kRefused, kWouldRefuse };

struct Verdict {
  [[nodiscard]] bool refused() const { return outcome == Outcome::kRefused; }
  [[nodiscard]] bool runs() const { return error == 0; }

  Outcome outcome = Outcome::kAllowed;
  Need cause{};      // the need that decided; its strings last only as long as its Needs
  Result error = 0;  // what the caller gets if the command does not run
};

// The first need that an enforcing layer or a fixed rule refuses decides.
Verdict Judge(const Layers& layers, const Needs& needs);
// Judge(layers, needs).runs(), for less work.
bool Runs(const Layers& layers, const Needs& needs);

}  // namespace rdmashim::policy
