// All the policies that a sandbox is under. A command is allowed if every layer allows it. A layer
// that audits or observes only logs what it would refuse, and loosens no other.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "policy/policy.h"

namespace rdmashim::policy {

struct Layer {
  // From the top. The job's is the default policy if it has no path. A further one is that of a
  // part of the job: a step, a container or a nested launch. `rdmashim cut` puts one above them
  // all.
  enum class Kind : uint8_t { kCut, kCeiling, kTenant, kJob, kFurther, kOptions };

  struct Cut {
    Value peers;
    std::string reason;
  };

  Kind kind;
  std::string path;
  Policy policy;
  uint64_t hash = 0;        // of its file's text
  std::vector<Cut> cuts{};  // for kCut: the latest that gave a reason
  bool is_named = false;    // the tenant has picked it from the site's policies
};

// Whether a sandbox that starts under these is only observed: one observes, and none enforces. A
// tenant cannot bring that about by naming a policy.
bool Observe(std::span<const Layer> layers);

// Stands for a container's list of nodes, which bounds a sandbox as an enforcing layer does.
inline constexpr LayerSet kContainerSpec = 1U << 31;

// One immutable value, and cheap to copy.
class Layers {
 public:
  static constexpr size_t kMost = 16;

  // From the top, with exactly one of kind kJob.
  explicit Layers(std::vector<Layer> layers);
  explicit Layers(Policy job) : Layers({{Layer::Kind::kJob, "", std::move(job)}}) {}

  // With a further layer, in the job's mode, for --device and --gpu. An empty list bounds nothing.
  [[nodiscard]] Layers WithOptions(const std::vector<std::string>& devices,
                                   const std::vector<std::string>& gpus) const;
  [[nodiscard]] Layers WithJobValue(Key key, Value value) const;
  // With each layer that enforces made to observe, but for a cut.
  [[nodiscard]] Layers Observing() const;

  [[nodiscard]] const std::vector<Layer>& all() const { return compiled_->layers; }
  [[nodiscard]] const Layer& job() const;

  [[nodiscard]] bool observes() const { return Observe(all()); }
  // Whether each of these layers observes, and so prints nothing.
  [[nodiscard]] bool AllObserve(LayerSet set) const { return (set & ~compiled_->observing) == 0; }

  // The layers that do not allow the need.
  [[nodiscard]] LayerSet Refusing(const Need& need) const;
  [[nodiscard]] bool AnyEnforces(LayerSet set) const { return (set & compiled_->enforcing) != 0; }
  // Whether the need raises no objection, and whether it stops the command.
  [[nodiscard]] bool Allows(const Need& need) const { return Refusing(need) == 0; }
  [[nodiscard]] bool Refuses(const Need& need) const { return AnyEnforces(Refusing(need)); }
  // The topmost layer that refuses it, or else that would. Null if no layer's file does.
  [[nodiscard]] const Layer* Deciding(const Need& need) const;
  // Those that judge a DEVX command by their other keys: all, once one that enforces asks for it.
  // Otherwise only a cut, and the layers in audit mode that ask.
  [[nodiscard]] LayerSet JudgingFirmware() const;

  // Three sums of the layers, for code that reads a value itself. Not every list can be summed
  // exactly (see Combine), so a need must be put to the layers and not to these.
  // What takes effect: it edits answers, hides things and is given to the shim.
  [[nodiscard]] const Policy& enforced() const { return compiled_->enforced; }
  // Every layer: what must be found out, trapped and counted.
  [[nodiscard]] const Policy& combined() const { return compiled_->combined; }
  // The job's own under the enforcing layers: what reports show, and `accept` and `audit`.
  [[nodiscard]] const Policy& settings() const { return compiled_->settings; }

 private:
  struct Compiled {
    std::vector<Layer> layers;
    LayerSet enforcing = kContainerSpec;
    LayerSet observing = 0;
    bool sets_paths = false;
    Policy enforced;
    Policy combined;
    Policy settings;
  };

  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace rdmashim::policy
