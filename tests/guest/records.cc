#include "tests/guest/records.h"

#include <fcntl.h>
#include <gtest/gtest.h>

#include "absl/strings/str_split.h"
#include "control/control_socket.h"
#include "tests/guest/fixture.h"

namespace rdmashim::test {

std::vector<Json> JsonLines(const std::string& text) {
  std::vector<Json> lines;
  for (const absl::string_view line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
    lines.push_back(Json::parse(line));
  }
  return lines;
}

std::vector<Json> Log::Read() const {
  EXPECT_TRUE(Eventually([] { return FindBroker("") == 0; }));
  return JsonLines(ReadFile(path()));
}

Outcome Rdmashim(std::vector<std::string> arguments, User user) {
  arguments.insert(arguments.begin(), Built("rdmashim"));
  return Execute({.argv = arguments, .mode = Mode::kNative, .user = user});
}

Json OwnStatus() {
  // Straight from the socket: starting a program for each of many steps would be slow.
  static const std::string name = [] {
    for (const Json& sandbox : Json(Json::parse(Rdmashim({"status", "--json"}).out)["sandboxes"])) {
      if (sandbox["broker_pid"] == OwnBroker()) {
        return sandbox["sandbox"].get<std::string>();
      }
    }
    std::abort();
  }();
  const UniqueFd link = control::ConnectTo(control::kStatusSocketPrefix, name);
  std::string text;
  control::ReadToEnd(link, LongestTimeout(), SIZE_MAX, text);
  return Json::parse(text);
}

}  // namespace rdmashim::test
