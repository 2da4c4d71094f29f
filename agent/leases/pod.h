// What the API server says of a pod, and which job that makes it part of.
#pragma once

#include <map>
#include <optional>

#include "agent/leases/async_api.h"

namespace rdmashim::agent {

// Of a pod's labels, with their keys. Each agent that follows the pod keeps them.
inline constexpr size_t kMostLabelBytes = 16 << 10;

// No annotation is read, as a tenant could write any address there.
struct Pod {
  static std::optional<Pod> Of(const nlohmann::json& object);
  bool operator==(const Pod&) const = default;
  [[nodiscard]] const std::string& key() const { return uid; }

  // It begins with `space`, so no label can put the pod into another namespace's job.
  [[nodiscard]] std::string Job(const std::string& space) const;

  std::string uid{};
  std::string node{};
  std::map<std::string, std::string> labels{};  // none if there are too many
  bool has_too_many_labels = false;
  bool has_finished = false;
};

// NotFound if there is none by that name.
void GetPod(AsyncApi& api, const std::string& space, const std::string& name, Done<Pod> done);

}  // namespace rdmashim::agent
