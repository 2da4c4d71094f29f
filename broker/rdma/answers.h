// Edits the kernel's answers, so that the device looks as the policy leaves it.
#pragma once

#include <span>

#include "broker/rdma/objects/device_file.h"
#include "broker/stages/needs.h"
#include "verbs/request.h"

namespace rdmashim::broker {

// `outputs` is what a successful Uverbs::Run left. shown_gids.h has the answers to the GID queries.
void EditAnswer(const NeedsContext& context, const verbs::Request& request,
                std::span<std::byte> outputs, bool hides_gid = false);

// In the answer to query_qp, under rdma.set.gid. `asked` is the index that the program has given.
void ShowGidIndexes(const NeedsContext& context, const VerbsFile& file,
                    std::optional<uint8_t> asked, std::span<std::byte> output);

}  // namespace rdmashim::broker
