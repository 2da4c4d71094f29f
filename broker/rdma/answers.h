// Edits the kernel's answers, so that the device looks as the policy leaves it.
#pragma once

#include <span>

#include "base/result.h"
#include "broker/stages/needs.h"
#include "verbs/request.h"

namespace rdmashim::broker {

// `outputs` is what a successful Uverbs::Run left. Returns the command's new result.
Result EditAnswer(const NeedsContext& context, const verbs::Request& request,
                  std::span<std::byte> outputs);

}  // namespace rdmashim::broker
