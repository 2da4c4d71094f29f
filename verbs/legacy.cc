#include "verbs/legacy.h"

#include <cerrno>

#include "verbs/table.h"

namespace rdmashim::verbs {
namespace {

// A write() has the core struct and the vendor's payload back to back, in both directions.
struct Parts {
  Bytes input;
  size_t core_in = 0;
  uint64_t response = 0;
  size_t core_out = 0;
  size_t payload_out = 0;
};

int SplitPlain(Bytes written, const Command& command, Parts& parts) {
  const auto header = Load<ib_uverbs_cmd_hdr>(written);
  if (size_t{header.in_words} * 4 != written.size()) return EINVAL;
  parts.input = written.subspan(sizeof header);
  const size_t output = size_t{header.out_words} * 4;
  if (parts.input.size() < command.request_size || output < command.response_size) return ENOSPC;
  parts.core_in = command.has_payload ? command.request_size : parts.input.size();
  if (command.response_size != 0) {
    parts.response = Load<uint64_t>(parts.input);
    parts.core_out = command.has_payload ? command.response_size : output;
    parts.payload_out = output - parts.core_out;
  }
  return 0;
}

int SplitExtended(Bytes written, Parts& parts) {
  const auto header = Load<ib_uverbs_cmd_hdr>(written);
  const auto extended = Load<ib_uverbs_ex_cmd_hdr>(written, sizeof header);
  const size_t headers = sizeof header + sizeof extended;
  parts.core_in = size_t{header.in_words} * 8;
  parts.response = extended.response;
  parts.core_out = size_t{header.out_words} * 8;
  parts.payload_out = size_t{extended.provider_out_words} * 8;
  if (written.size() != headers + parts.core_in + size_t{extended.provider_in_words} * 8 ||
      extended.cmd_hdr_reserved != 0 ||
      (parts.response == 0) != (parts.core_out + parts.payload_out == 0)) {
    return EINVAL;
  }
  parts.input = written.subspan(headers);
  return 0;
}

}  // namespace

DecodeError ConvertWrite(Bytes written, uint32_t driver, Builder& ioctl) {
  if (written.size() < sizeof(ib_uverbs_cmd_hdr)) {
    return {EINVAL, "a write too short for a header, at length",
            static_cast<uint32_t>(written.size())};
  }
  const uint32_t number = Load<ib_uverbs_cmd_hdr>(written).command;
  const Command* command = FindCommand(LegacyKey(number));
  if (command == nullptr) return {EOPNOTSUPP, "an unknown legacy command", number};

  Parts parts;
  const int error = (number & IB_USER_VERBS_CMD_FLAG_EXTENDED) != 0
                        ? SplitExtended(written, parts)
                        : SplitPlain(written, *command, parts);
  if (error != 0) return {error, "lengths that do not fit legacy command", number};
  if (parts.input.size() > UINT16_MAX || parts.core_out + parts.payload_out > UINT16_MAX) {
    return {E2BIG, "more than an attribute can carry, in legacy command", number};
  }

  ioctl = Builder::Legacy(driver, number);
  ioctl.In(UVERBS_ATTR_CORE_IN, parts.input.first(parts.core_in));
  ioctl.In(UVERBS_ATTR_UHW_IN, parts.input.subspan(parts.core_in));
  if (parts.core_out != 0) ioctl.Add(UVERBS_ATTR_CORE_OUT, parts.core_out, parts.response);
  if (parts.payload_out != 0) {
    ioctl.Add(UVERBS_ATTR_UHW_OUT, parts.payload_out, parts.response + parts.core_out);
  }
  return {};
}

}  // namespace rdmashim::verbs
