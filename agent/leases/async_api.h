// The Kubernetes API, for callers on the loop's thread.
#pragma once

#include <memory>
#include <nlohmann/json.hpp>
#include <string>

#include "agent/core/loop.h"

namespace rdmashim::agent {

// A watch whose server cannot be reached any more ends within this time.
inline constexpr absl::Duration kLongestSilence = absl::Seconds(3);

// No callback runs before the call that it was given to has returned. Statuses are as Api's.
class AsyncApi {
 public:
  struct Watcher {
    std::function<void()> opened;
    std::function<void(const nlohmann::json& event)> event;
    std::function<void(const absl::Status& status)> ended;  // OK if the server has ended it
  };

  virtual ~AsyncApi() = default;

  virtual void Call(const std::string& method, const std::string& path, nlohmann::json body,
                    Done<nlohmann::json> done) = 0;
  // Once the result has been destroyed, the watch is closed and nothing more is called.
  [[nodiscard]] virtual std::shared_ptr<void> Watch(const std::string& path, Watcher watcher) = 0;
};

// Null if there is no such member.
inline const nlohmann::json& MemberAt(const nlohmann::json& object,
                                      std::initializer_list<const char*> path) {
  static const nlohmann::json kNone;
  const nlohmann::json* at = &object;
  for (const char* name : path) {
    const auto found = at->find(name);
    if (found == at->end()) return kNone;
    at = &*found;
  }
  return *at;
}

// Empty unless that member is a string.
inline std::string TextAt(const nlohmann::json& object, std::initializer_list<const char*> path) {
  const nlohmann::json& text = MemberAt(object, path);
  return text.is_string() ? text.get<std::string>() : "";
}

}  // namespace rdmashim::agent
