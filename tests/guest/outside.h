// Lets a confined test body run commands outside its sandbox, as an operator would.
#pragma once

#include <string>
#include <thread>

#include "tests/guest/records.h"
#include "tests/guest/stock.h"

namespace rdmashim::test {

// Make it before the body is launched. In the outer process it serves the body's requests.
class Outside {
 public:
  Outside();
  Outside(const Outside&) = delete;
  Outside& operator=(const Outside&) = delete;
  ~Outside();

  // The rest are for the body. By default each runs as the body's own user.
  static Outcome Run(const Words& argv, User user = OwnUser());
  static Outcome Rdmashim(const Words& arguments, User user = OwnUser());
  // Adds --json, and expects the status.
  static Json Report(const Words& arguments, int status = 0);

  // Applies a policy with this text to the body's sandbox.
  static Outcome Apply(const std::string& policy, const Words& options = {});

  // The host's RC QPs that are ready to send, by the kernel's own account.
  static int ReadyQps();

  // Names the body's sandbox.
  static std::string Self();

 private:
  static User OwnUser();

  UniqueFd server_;
  std::jthread thread_;
};

}  // namespace rdmashim::test
