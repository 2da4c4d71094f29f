#include "agent/link/endpoint.h"

#include <algorithm>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/printable.h"

namespace rdmashim::agent {

std::string Endpoint::Text() const {
  return host.find(':') == std::string::npos ? absl::StrCat(host, ":", port)
                                             : absl::StrCat("[", host, "]:", port);
}

absl::StatusOr<Endpoint> ParseEndpoint(std::string_view text, uint16_t default_port) {
  constexpr size_t kLongestHost = 253;
  const auto malformed = [&] {
    return absl::InvalidArgumentError(
        absl::StrCat("\"", Printable(std::string(text.substr(0, kLongestHost))),
                     "\" is no address; write one such as node1, 10.0.0.1:", default_port,
                     " or [fd00::1]:", default_port));
  };
  std::string_view host = text;
  std::string_view rest;
  if (text.starts_with('[')) {
    const size_t end = text.find(']');
    if (end == std::string_view::npos) return malformed();
    host = text.substr(1, end - 1);
    rest = text.substr(end + 1);
  } else if (std::ranges::count(text, ':') == 1) {
    host = text.substr(0, text.find(':'));
    rest = text.substr(host.size());
  }
  const auto is_plain = [](char letter) {
    return absl::ascii_isalnum(letter) ||
           std::string_view(".-_:%").find(letter) != std::string::npos;
  };
  if (host.empty() || host.size() > kLongestHost || !std::ranges::all_of(host, is_plain))
    return malformed();
  Endpoint endpoint{std::string(host), default_port};
  if (rest.empty()) return endpoint;
  const char* const last = rest.data() + rest.size();
  const auto [end, error] = std::from_chars(rest.data() + 1, last, endpoint.port);
  if (rest[0] != ':' || error != std::errc() || end != last) return malformed();
  return endpoint;
}

}  // namespace rdmashim::agent
