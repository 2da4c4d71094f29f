#include "agent/link/frame.h"

#include <bit>
#include <cstring>

#include "absl/strings/str_cat.h"

namespace rdmashim::agent {
namespace {

struct FrameHeader {
  uint32_t size;
  Frame::Kind kind;
  Service service;
  uint8_t code;
  uint8_t zero;
  uint64_t id;
};
static_assert(sizeof(FrameHeader) == Frame::kHeaderBytes);
static_assert(std::endian::native == std::endian::little);

absl::Status Check(const FrameHeader& header) {
  if (header.kind >= Frame::Kind::kCount || header.service >= Service::kCount || header.zero != 0 ||
      header.code > static_cast<int>(absl::StatusCode::kUnauthenticated))
    return absl::InvalidArgumentError("it sent a malformed frame");
  if (header.size <= MostBodyBytes(header.service)) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat("it began a frame of ", header.size,
                                            " bytes, and the most is ",
                                            MostBodyBytes(header.service)));
}

}  // namespace

void Frame::AppendTo(std::string& bytes) const {
  const FrameHeader header{static_cast<uint32_t>(body.size()), kind, service,
                           static_cast<uint8_t>(code),         0,    id};
  bytes.append(reinterpret_cast<const char*>(&header), sizeof header).append(body);
}

absl::Status FrameReader::Feed(std::string_view bytes, absl::FunctionRef<void(const Frame&)> take) {
  if (!partial_.empty()) bytes = partial_.append(bytes);
  const size_t before = bytes.size();
  for (FrameHeader header; bytes.size() >= sizeof header;) {
    std::memcpy(&header, bytes.data(), sizeof header);
    if (absl::Status status = Check(header); !status.ok()) return status;
    if (bytes.size() < sizeof header + header.size) break;
    take({header.kind, header.service, static_cast<absl::StatusCode>(header.code), header.id,
          bytes.substr(sizeof header, header.size)});
    bytes.remove_prefix(sizeof header + header.size);
  }
  // A swap, unlike an assignment, gives a large frame's memory back.
  if (bytes.size() != before || partial_.empty()) std::string(bytes).swap(partial_);
  return absl::OkStatus();
}

}  // namespace rdmashim::agent
