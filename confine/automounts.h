// Automounts that a Landlock rule would miss.
//
// A rule on a mount point is skipped once a file system is mounted over it. Below a folder that has
// a rule that does not matter, but a split folder has none (see landlock.h). So an automount there
// is set off before the rules are made, and is kept from expiring while the sandbox runs.
#pragma once

#include <string>
#include <vector>

#include "base/unique_fd.h"
#include "host/mounts.h"

namespace rdmashim::confine {

struct Automounts {
  std::vector<UniqueFd> held;           // each mount stays for as long as its fd is open
  std::vector<std::string> unanswered;  // any look-up of these would now wait
};

// `hidden` is as for LandlockRuleset::Build.
Automounts HoldAutomounts(const std::vector<host::Mount>& mounts,
                          const std::vector<std::string>& hidden);

}  // namespace rdmashim::confine
