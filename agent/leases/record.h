// Who has an address, as one Lease says it. The Lease is named after the address, so that to create
// it is to claim the address, and to find the holder takes one read.
#pragma once

#include "agent/core/directory.h"
#include "agent/leases/async_api.h"

namespace rdmashim::agent {

// Every such Lease has this label. Its value is "pod", "node" or "withdrawn".
inline constexpr const char* kAddressLabel = "rdmashim.address";

struct RecordedNode {
  bool operator==(const RecordedNode&) const = default;

  std::string name{};
  std::string uid{};
  std::string endpoint{};  // of its agent
};

// With no pod, it is of an address that the nodes' sandboxes share. Several nodes may have one, as
// two InfiniBand subnets may have the same prefix and LIDs.
struct Record {
  // A Lease whose content is not understood gives a record with no holder.
  static std::optional<Record> Of(const nlohmann::json& lease);
  bool operator==(const Record&) const = default;
  [[nodiscard]] const control::Address& key() const { return address; }

  // The nodes own it, so that Kubernetes deletes it when it has deleted them.
  [[nodiscard]] nlohmann::json Lease() const;
  [[nodiscard]] bool IsOn(const std::string& node) const;
  [[nodiscard]] bool IsShared() const { return !pod && !is_withdrawn && !nodes.empty(); }

  control::Address address{};
  std::vector<RecordedNode> nodes{};  // the pod's, or the one that has withdrawn it
  std::optional<Resident> pod{};
  std::string pod_name{};
  std::string pod_uid{};
  bool is_withdrawn = false;
};

// Label selectors.
std::string InNamespace(const std::string& space);
std::string InJob(const std::string& job);
std::string OnNode(const std::string& node);

// The paths of the Leases in one namespace.
class LeasePaths {
 public:
  explicit LeasePaths(const std::string& space)
      : all_("/apis/coordination.k8s.io/v1/namespaces/" + space + "/leases") {}

  [[nodiscard]] const std::string& All() const { return all_; }
  [[nodiscard]] std::string Of(const control::Address& address) const;
  [[nodiscard]] std::string Selected(const std::string& selector) const {
    return all_ + "?labelSelector=" + selector;
  }

 private:
  std::string all_;
};

// Whether the record's pod exists and has not finished, or else whether one of its nodes exists.
void AskIfHolderLives(AsyncApi& api, const Record& record, Done<bool> done);

}  // namespace rdmashim::agent
