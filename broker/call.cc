#include "broker/call.h"

#include <algorithm>
#include <atomic>

#include "verbs/describe.h"

namespace rdmashim::broker {

Result Call::Fail(int error, std::string_view message) const {
  auto& line = mailbox().message;
  line[message.copy(line.data(), line.size() - 1)] = '\0';
  return -error;
}

Result Call::Refuse(const policy::Verdict& verdict, const verbs::Request& request) const {
  verbs::Text text;
  if (!verdict.quiet()) policy::Explain(text, verdict, request);
  return Fail(verdict.error(), text.view());
}

VettedRequest::VettedRequest(const Call& call, Decoder decode) {
  // The one read of the program's bytes.
  protocol::Slot& mailbox = call.mailbox();
  const size_t size =
      std::min<size_t>(std::atomic_ref(mailbox.request_bytes).load(), mailbox.request.size());
  bytes_.assign(mailbox.request.begin(), mailbox.request.begin() + size);

  if (const verbs::DecodeError error = decode(bytes_, request_)) {
    verbs::Text text;
    if (error.reason != nullptr) verbs::DescribeError(text, error);
    refusal_ = call.Fail(error.error, text.view());
    return;
  }
  const policy::Verdict verdict = policy::Judge(call.sandbox.config.policy.rules, request_);
  if (verdict.refused()) refusal_ = call.Refuse(verdict, request_);
}

}  // namespace rdmashim::broker
