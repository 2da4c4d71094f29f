#include "policy/layers.h"

#include <algorithm>
#include <bit>

#include "policy/implied.h"
#include "policy/path_settings.h"
#include "policy/types.h"

namespace rdmashim::policy {
namespace {

// Puts `sum` under the next layer up. One that does not `bind` gives only its audit settings and
// gpu.strict.
void Bound(Policy& sum, const Policy& above, bool binds) {
  for (const KeyRow& row : kKeys) {
    Value& ours = sum[row.key];
    const Value& theirs = above[row.key];
    if (theirs.unbounded) continue;
    switch (row.combine) {
      case Combine::kLowest:
        break;
      case Combine::kInherit:
      case Combine::kIntersect:
        if (binds && ours.unbounded) {
          ours = theirs;
        } else if (binds && row.combine == Combine::kIntersect) {
          TypeOf(row.key).intersect(ours, theirs);
        }
        break;
      case Combine::kOverrule:
        if (binds) ours = theirs;
        break;
      case Combine::kOnIfEither:
        ours.number |= theirs.number;
        break;
      case Combine::kTopmost:
        ours = theirs;
        break;
    }
  }
}

Policy Sum(const std::vector<Layer>& layers, LayerSet binding) {
  Policy sum = Policy::AllowingAll();
  sum[Key::kAccept] = layers.back().policy[Key::kAccept];
  sum[Key::kMode] = layers.back().policy[Key::kMode];
  for (size_t i = layers.size(); i-- > 0;) Bound(sum, layers[i].policy, (binding >> i & 1) != 0);
  return sum;
}

}  // namespace

bool Observe(std::span<const Layer> layers) {
  if (!layers.empty() && layers[0].kind == Layer::Kind::kCut) layers = layers.subspan(1);
  return std::ranges::none_of(layers, &Policy::enforce, &Layer::policy) &&
         std::ranges::any_of(layers, [](const Layer& layer) {
           return layer.policy.observe() && !layer.is_named && layer.kind != Layer::Kind::kOptions;
         });
}

Layers::Layers(std::vector<Layer> layers) {
  auto compiled = std::make_shared<Compiled>();
  LayerSet own = 0;
  for (size_t i = 0; i < layers.size(); ++i) {
    if (layers[i].policy.enforce()) compiled->enforcing |= 1U << i;
    if (layers[i].policy.observe()) compiled->observing |= 1U << i;
    if (layers[i].kind >= Layer::Kind::kJob) own |= 1U << i;
  }
  compiled->enforced = Sum(layers, compiled->enforcing);
  compiled->combined = Sum(layers, UINT32_MAX);
  compiled->settings = Sum(layers, compiled->enforcing | own);
  compiled->sets_paths = SetsPaths(compiled->combined);
  compiled->layers = std::move(layers);
  compiled_ = std::move(compiled);
}

const Layer& Layers::job() const {
  return *std::ranges::find(all(), Layer::Kind::kJob, &Layer::kind);
}

Layers Layers::WithOptions(const std::vector<std::string>& devices,
                           const std::vector<std::string>& gpus) const {
  if (devices.empty() && gpus.empty()) return *this;
  Policy options = Policy::AllowingAll();
  for (const Key key : {Key::kMode, Key::kAccept}) options[key] = job().policy[key];
  if (!devices.empty()) options[Key::kDevices] = {.set_in_file = true, .entries = devices};
  if (!gpus.empty()) options[Key::kGpuDevices] = {.set_in_file = true, .entries = gpus};
  // A flag cannot loosen the defaults that it brings, so the launch's own policy may.
  for (const KeyRow& row : kKeys) {
    if (row.syntax.type == Type::kSwitch)
      options[row.key].set_in_file = all().back().policy[row.key].set_in_file;
  }
  ApplyImpliedDefaults(options);
  std::vector<Layer> layers = all();
  layers.push_back({Layer::Kind::kOptions, "", std::move(options)});
  return Layers(std::move(layers));
}

Layers Layers::WithJobValue(Key key, Value value) const {
  std::vector<Layer> layers = all();
  std::ranges::find(layers, Layer::Kind::kJob, &Layer::kind)->policy[key] = std::move(value);
  return Layers(std::move(layers));
}

Layers Layers::Observing() const {
  std::vector<Layer> layers = all();
  for (Layer& layer : layers) {
    if (layer.policy.enforce() && layer.kind != Layer::Kind::kCut)
      layer.policy[Key::kMode].number = kObserve;
  }
  return Layers(std::move(layers));
}

LayerSet Layers::Refusing(const Need& need) const {
  if (need.refused_by) return *need.refused_by;
  const auto refusing = [this](const Need& one) {
    LayerSet set = 0;
    for (size_t i = 0; i < all().size(); ++i) {
      if (!all()[i].policy.Allows(one)) set |= 1U << i;
    }
    return set;
  };
  const Value* const map = compiled_->sets_paths ? MapBefore(combined(), need) : nullptr;
  if (map == nullptr || MapBefore(enforced(), need) != nullptr) return refusing(need);
  // A layer that does not enforce changes no path, and judges the one that it would have made.
  Need as_set = need;
  as_set.value = Mapped(*map, static_cast<uint8_t>(need.value));
  return (refusing(need) & compiled_->enforcing) | (refusing(as_set) & ~compiled_->enforcing);
}

LayerSet Layers::JudgingFirmware() const {
  LayerSet vetting = 0;
  for (size_t i = 0; i < all().size(); ++i) {
    if (all()[i].policy[Key::kDevx].number == kDevxUnvetted) continue;
    if (all()[i].policy.enforce() && all()[i].kind != Layer::Kind::kCut) return kAllLayers;
    vetting |= 1U << i;
  }
  return vetting;
}

const Layer* Layers::Deciding(const Need& need) const {
  LayerSet refusing = RowOf(need.key).IsFixed() ? 0 : Refusing(need);
  if (AnyEnforces(refusing)) refusing &= compiled_->enforcing;
  const auto index = static_cast<size_t>(std::countr_zero(refusing));
  return index < all().size() ? &all()[index] : nullptr;
}

}  // namespace rdmashim::policy
