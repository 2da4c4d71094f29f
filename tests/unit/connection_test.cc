#include "control/connection.h"

#include <gtest/gtest.h>

namespace rdmashim::control {
namespace {

TEST(PackedConnections, KeepWhatIsUnknownApartFromZero) {
  const std::vector<Connection> sent = {
      {.pid = 7,
       .program = "a;b",
       .qp = 17,
       .peer = "lid:3",
       .sent_per_second = UINT64_MAX,
       .stalled = true},
      {.pid = 7, .program = "a;b", .qp = 0, .sent_per_second = 0, .stalled = false},
      {.pid = 7},
      {.pid = 7}};
  const std::vector<Connection> received =
      UnpackConnections(Json::parse(Dump(PackConnections(sent))));
  EXPECT_TRUE(received == sent);
}

TEST(PackedConnections, ALaterReleasesFieldIsSkippedAndAMissingTextIsAnError) {
  const auto unpack = [](const char* rows) {
    return UnpackConnections({{"texts", Json::array()}, {"rows", rows}});
  };
  EXPECT_EQ(unpack("a7z9;f3;a").size(), 2);
  EXPECT_EQ(unpack("a7z9;f3;").at(1).pid, 7);
  EXPECT_THROW(unpack("b0;"), Json::exception);
}

}  // namespace
}  // namespace rdmashim::control
