// Files that the sandbox's Landlock ruleset has no rule for, as they appeared in / or were mounted
// there after it began. confine/landlock.h says why.
#pragma once

#include <sys/types.h>

#include "base/result.h"
#include "base/unique_fd.h"

namespace rdmashim::shim {

// Has the broker open the file that the O_PATH fd `found` names, under that same fd number.
Result OpenLateFile(UniqueFd found, int flags);

// None of these changes errno.

// The broker cannot open a file for the kernel's exec, or for the loader. Says so, once, if `path`
// is such a file.
void ExplainIfLate(const char* path);

// If `path` would be a new folder in /, moves one that has a rule there. Returns whether it has.
bool MakeFromSpareFolder(int folder, const char* path, mode_t mode);

// The same for an empty folder that has just been made, and that no other process knows of yet.
void ReplaceWithSpareFolder(const char* path);

}  // namespace rdmashim::shim
