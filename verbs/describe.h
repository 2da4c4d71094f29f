// Shows a request as strace would.
#pragma once

#include "base/text.h"
#include "verbs/request.h"

namespace rdmashim::verbs {

// Visits the parameters that have a name and a value.
template <typename Visitor>
void ForEachShown(const Request& request, Visitor visit) {
  const auto all = static_cast<ParamSet>((uint64_t{1} << request.command->params.size()) - 1);
  request.ForEachParam(all, [&](const Param& param) {
    const std::optional<Bytes> value = request.Read(param);
    if (value && !param.name.view().empty()) visit(param, *value);
  });
}

// Adds, say, "reg_mr(pd_handle=0, start=0x7f00, length=4096, access_flags=local_write)".
void Describe(Text& text, const Request& request);

// Adds one parameter's value.
void DescribeValue(Text& text, const Param& param, Bytes value);

// Adds why a request could not be decoded.
void DescribeError(Text& text, const DecodeError& error);

}  // namespace rdmashim::verbs
