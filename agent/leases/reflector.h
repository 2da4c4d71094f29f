// Follows one collection of the API, by a list and then a watch.
#pragma once

#include <map>
#include <optional>

#include "agent/leases/async_api.h"
#include "agent/leases/pacing.h"

namespace rdmashim::agent {

class Reflector {
 public:
  enum class State : uint8_t { kStarting, kCurrent, kBroken };

  // `path` has a query already. No callback may destroy this.
  Reflector(Loop& loop, AsyncApi& api, std::string path, std::function<void()> state_changed);
  virtual ~Reflector() = default;

  [[nodiscard]] State state() const { return state_; }
  // Why it is broken.
  [[nodiscard]] const absl::Status& failure() const { return failure_; }

 private:
  virtual void BeginList() = 0;
  virtual void Listed(const nlohmann::json& object) = 0;
  virtual void EndList() = 0;
  virtual void Changed(const nlohmann::json& object, bool is_deleted) = 0;

  void List(const std::string& token);
  void Watch();
  void Take(const nlohmann::json& event);
  void Break(absl::Status status);
  void SetState(State state);

  Loop& loop_;
  AsyncApi& api_;
  const std::string path_;
  const std::function<void()> state_changed_;
  State state_ = State::kStarting;
  absl::Status failure_;
  int failures_ = 0;
  std::string version_;
  std::optional<absl::Time> opened_;
  std::shared_ptr<void> watch_;
  Lifetime attempt_;
};

// The collection's objects, by Item::key(). One for which Item::Of gives nothing is left out.
template <typename Item>
class Mirror : public Reflector {
 public:
  using Key = std::decay_t<decltype(std::declval<Item>().key())>;
  // One of the two is null if the item has come or gone. items() has the change already.
  using OnChange = std::function<void(const Key& key, const Item* before, const Item* now)>;

  Mirror(Loop& loop, AsyncApi& api, std::string path, OnChange changed,
         std::function<void()> state_changed)
      : Reflector(loop, api, std::move(path), std::move(state_changed)),
        changed_(std::move(changed)) {}

  [[nodiscard]] const std::map<Key, Item>& items() const { return items_; }
  [[nodiscard]] const Item* Find(const Key& key) const {
    const auto found = items_.find(key);
    return found == items_.end() ? nullptr : &found->second;
  }

 private:
  void BeginList() override { listed_.clear(); }

  void Listed(const nlohmann::json& object) override {
    if (std::optional<Item> item = Item::Of(object)) {
      const Key key = item->key();
      listed_.emplace(key, *std::move(item));
    }
  }

  void EndList() override {
    for (auto next = items_.begin(); next != items_.end();) {
      const auto one = next++;
      if (!listed_.contains(one->first)) Erase(one->first);
    }
    while (!listed_.empty()) Put(std::move(listed_.extract(listed_.begin()).mapped()));
  }

  void Changed(const nlohmann::json& object, bool is_deleted) override {
    std::optional<Item> item = Item::Of(object);
    if (!item) return;
    is_deleted ? Erase(item->key()) : Put(*std::move(item));
  }

  void Erase(const Key& key) {
    if (const auto gone = items_.extract(key)) changed_(gone.key(), &gone.mapped(), nullptr);
  }

  void Put(Item item) {
    const auto [at, is_new] = items_.try_emplace(item.key());
    std::swap(at->second, item);
    if (is_new || item != at->second) changed_(at->first, is_new ? nullptr : &item, &at->second);
  }

  const OnChange changed_;
  std::map<Key, Item> items_;
  std::map<Key, Item> listed_;  // the pages so far
};

}  // namespace rdmashim::agent
