#include <gmock/gmock.h>

#include "agent/link/endpoint.h"
#include "agent/link/frame.h"
#include "agent/link/keys.h"
#include "agent/link/lobby.h"

namespace rdmashim::agent {
namespace {

TEST(Endpoints, AreReadWithAndWithoutAPort) {
  for (const auto& [text, whole] : {std::pair{"node1", "node1:9478"},
                                    {"node-1.example:80", "node-1.example:80"},
                                    {"10.0.0.1", "10.0.0.1:9478"},
                                    {"fd00::1", "[fd00::1]:9478"},
                                    {"[fd00::1]", "[fd00::1]:9478"},
                                    {"[fe80::1%eth0]:65535", "[fe80::1%eth0]:65535"}})
    EXPECT_EQ(ParseEndpoint(text, kLinkPort).value().Text(), whole);
  for (const char* text : {"", ":80", "a:", "a:65536", "a:-1", "a:8x", "[::1", "[::1]80", "a b"}) {
    EXPECT_THAT(ParseEndpoint(text, kLinkPort).status().ToString(),
                testing::HasSubstr("is no address; write one such as"))
        << text;
  }
}

TEST(KeyFiles, AreReadAsEditorsSaveThem) {
  const SiteKeys keys = {NewKey().value(), NewKey().value()};
  ASSERT_NE(keys[0], keys[1]);
  EXPECT_EQ(ParseKeys(KeyFileText(keys)).value(), keys);
  const auto line = [&](int index) { return KeyFileText({keys[index]}).substr(0, 79); };
  const std::string mark = "\xef\xbb\xbf";
  EXPECT_EQ(ParseKeys(mark + line(0) + " \t\r\n\r\n# the old one\r\n" + mark + line(1)).value(),
            keys);
}

TEST(KeyFiles, AnErrorNamesTheLineAndQuotesNothing) {
  const std::string digits(64, 'a');
  for (const auto& [text, said] :
       {std::pair<std::string, const char*>{"# nothing\n", "it has no key"},
        {digits, "line 1 is no key"},
        {"\nrdmashim-key-2:" + digits, "line 2 is a key of another version"},
        {"rdmashim-key-1:" + digits.substr(1), "64 hexadecimal digits"},
        {"rdmashim-key-1:g" + digits.substr(1), "64 hexadecimal digits"},
        {"rdmashim-key-1:a" + digits, "64 hexadecimal digits"}}) {
    const std::string error = ParseKeys(text).status().ToString();
    EXPECT_THAT(error, testing::HasSubstr(said));
    EXPECT_THAT(error, testing::Not(testing::HasSubstr("aaaa")));
  }
}

TEST(Frames, AreTheSameHoweverTheBytesAreSplit) {
  const std::vector<std::string> bodies = {"first", "", std::string(100, 'x')};
  std::string bytes;
  for (const std::string& body : bodies) Frame{.id = body.size(), .body = body}.AppendTo(bytes);
  for (size_t step = 1; step <= bytes.size(); ++step) {
    FrameReader reader;
    std::vector<std::string> got;
    const auto take = [&](const Frame& frame) {
      EXPECT_EQ(frame.id, frame.body.size());
      got.emplace_back(frame.body);
    };
    for (size_t at = 0; at < bytes.size(); at += step)
      ASSERT_TRUE(reader.Feed(bytes.substr(at, step), take).ok());
    EXPECT_EQ(got, bodies) << step;
  }
}

TEST(Lobby, TheOldestOfTheAddressWithTheMostMakesRoom) {
  std::array<int, 6> guests{};
  Lobby<int> lobby(3, 2);
  EXPECT_EQ(lobby.Enter("quiet", &guests[0]), nullptr);
  EXPECT_EQ(lobby.Enter("flood", &guests[1]), nullptr);
  EXPECT_EQ(lobby.Enter("flood", &guests[2]), nullptr);
  EXPECT_EQ(lobby.Enter("flood", &guests[3]), &guests[1]);
  EXPECT_EQ(lobby.Enter("new", &guests[4]), &guests[2]);
  lobby.Leave("new", &guests[4]);
  EXPECT_EQ(lobby.Enter("newer", &guests[5]), nullptr);
}

}  // namespace
}  // namespace rdmashim::agent
