// Sends uverbs commands on one of the broker's fds: the program's, and the ledger's own queries.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/result.h"
#include "base/unique_fd.h"
#include "protocol/mailbox.h"
#include "verbs/firmware.h"
#include "verbs/request.h"

namespace rdmashim::broker {

// A region, as the kernel reports it.
struct Extent {
  bool operator==(const Extent&) const = default;

  // Whether it touches one page more than its length needs. The kernel makes sure that the I/O
  // address has the same offset in its page as the start has.
  [[nodiscard]] bool Straddles() const;

  uint64_t length = 0;
  uint64_t iova = 0;
};

struct QueriedRegion {
  bool operator==(const QueriedRegion&) const = default;

  Extent extent;
  uint32_t key = 0;
};

// An open uverbs file.
struct Uverbs {
  int fd;
  uint32_t driver;

  // Which of the known vendors' drivers stands behind `fd`.
  static const verbs::Vendor* FindVendor(int fd);

  // Runs a program's request on the broker's copy of it. Its outputs go to `outputs`, packed as
  // verbs::OutputBytes says and zeroed beforehand, and `written` gets a bit at the place of each
  // that the kernel filled. `cgroup` is the cgroup.procs of the cgroup to run it in, or -1.
  Result Run(const verbs::Request& request, std::span<std::byte> outputs, uint32_t& written,
             int cgroup) const;

  // Zeros if the file has no context.
  [[nodiscard]] protocol::ContextFacts DescribeContext() const;

  Result QueryGid(unsigned port, unsigned index, ib_uverbs_gid_entry& entry) const;
  // The entries of all ports that are not empty. Nothing if they are more than 2,047.
  [[nodiscard]] std::optional<std::vector<ib_uverbs_gid_entry>> QueryGids() const;
  // It gets every event of the device and its ports from now on.
  [[nodiscard]] UniqueFd NewAsyncEventFile() const;

  // Rings a QP's send doorbell.
  [[nodiscard]] Result Ring(uint32_t qp_handle) const;

  // The handles of the context's objects of one type; nothing if the kernel's list may be cut
  // short.
  [[nodiscard]] std::optional<std::vector<uint32_t>> List(uint16_t object) const;

  Result QueryRegion(uint64_t handle, QueriedRegion& region) const;

  Result QueryQp(uint32_t handle, uint32_t mask, ib_uverbs_query_qp_resp& answer) const;
  [[nodiscard]] Result MoveQpToError(uint32_t handle) const;
  // The DEVX forms of the two above, for a QP whose state the kernel does not know.
  Result QueryFirmwareQp(uint32_t handle, uint32_t number, verbs::Inbox& found) const;
  [[nodiscard]] Result MoveFirmwareQpToError(uint32_t handle, uint32_t number) const;

  // A new completion channel. It polls as POLLERR once the context has gone, and does not keep the
  // context alive. Fails with EINVAL if the file has no context yet.
  [[nodiscard]] UniqueFd NewChannel() const;

  // Whether a completion channel was made on this very file. This stands in for kcmp, which
  // container profiles forbid.
  [[nodiscard]] bool Owns(int channel) const;
};

}  // namespace rdmashim::broker
