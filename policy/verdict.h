// What the rules say of a request, and how that is put to the user.
#pragma once

#include <cstdint>

#include "policy/rules.h"
#include "verbs/request.h"
#include "verbs/text.h"

namespace rdmashim::policy {

enum class Rule : uint8_t {
  kNone,
  kDevices,
  kRemoteAccess,  // detail: the missing rights
  kMemoryWindow,  // detail: the missing rights
  kRawPacket,
  kFlowSteering,
  kDevx,
  kDevxProbe,
  kReserved,
  kLimit,  // detail: the limit
  kCount,
};

struct Verdict {
  Rule rule = Rule::kNone;
  uint64_t detail = 0;

  [[nodiscard]] bool refused() const { return rule != Rule::kNone; }

  // Never ENOTTY or EPROTONOSUPPORT, which would send libibverbs to the legacy form.
  [[nodiscard]] int error() const;

  // A library's routine probe for a feature is answered, and is worth no message.
  [[nodiscard]] bool quiet() const { return rule == Rule::kDevxProbe; }
};

// Applies the rules that need only the request's bytes. So the verdict is right for whichever
// device the fd turns out to be.
Verdict Judge(const Rules& rules, const verbs::Request& request);

// Adds the whole line for a refusal: the command, the rule, and what to change.
void Explain(verbs::Text& text, const Verdict& verdict, const verbs::Request& request);

}  // namespace rdmashim::policy
