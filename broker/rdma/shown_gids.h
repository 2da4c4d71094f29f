// Which GIDs a sandbox sees, and at which indexes: in the answers to its queries, and in /sys.
#pragma once

#include <span>

#include "broker/rdma/objects/device_file.h"
#include "broker/session/call.h"
#include "broker/stages/needs.h"
#include "control/snapshot.h"

namespace rdmashim::broker {

// Whether its rules let it send from that address. rdma.set.gid then picks among those.
bool MayUseGid(const NeedsContext& context, const verbs::Gid& gid);

// These give nothing unless `policy` has rdma.set.gid and the port is RoCE's. They differ in how
// they check that the host's index is still right: by a query on the file, or else in /sys.
std::optional<GidTable> GidTableFor(const NeedsContext& context, const policy::Policy& policy,
                                    const VerbsFile& file, unsigned port, bool only_looks = false);
std::optional<GidTable> GidTableIn(const NeedsContext& context, const host::RdmaDevice& device,
                                   unsigned port, bool only_looks = true);
// As it was when somebody last checked.
std::optional<GidTable> KnownGidTable(const NeedsContext& context, const host::RdmaDevice& device,
                                      unsigned port);

// Why the table has nothing at this index.
control::Fault FaultOfIndex(const GidTable& table, const host::RdmaDevice& device, unsigned port,
                            unsigned index);
// "choose GID index 0, 1, 2 or 3 (192.0.2.1), ..."
std::string RemedyForIndex(const GidTable& table);

// `result` is the kernel's, and the answer to QUERY_GID_ENTRY is put in its place.
Result AnswerGidEntry(const NeedsContext& context, const VerbsFile& file,
                      const verbs::Request& request, Result result, std::span<std::byte> outputs,
                      uint32_t& written);
// For a QUERY_GID_TABLE that has succeeded.
Result AnswerGidTable(const NeedsContext& context, const VerbsFile& file,
                      const verbs::Request& request, std::span<std::byte> outputs);

// Op::kLookupGid.
Result LookUpGid(const NeedsContext& context, uint64_t operand);

// For protocol::kWantsGids. Where it gives no table, the shim sends each query.
void GiveGids(const NeedsContext& context, const Call& call, const VerbsFile& file, unsigned port);

}  // namespace rdmashim::broker
