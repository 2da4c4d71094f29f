// Starting a sandbox around the calling process, or a launch inside the one that it is in. The
// shim's constructor and `rdmashim run` both do it with this code, which allocates nothing.
#pragma once

#include <cstdint>
#include <span>

#include "base/text.h"
#include "base/unique_fd.h"

namespace rdmashim::control {

// Starts `program` as this process's broker, with the hidden subcommand and `arguments`, and
// confines the process. On failure the caller must exit, after showing `error` unless it is empty,
// in which case the broker has spoken.
bool EnterNewSandbox(const char* program, std::span<const char* const> arguments,
                     const char* log_level, Text& error);

// For a PID 1 that is about to exit, and so to kill the broker before it has written its last
// records and removed its spare folders.
void FinishSandbox();

// The memfd of the sandbox's sysfs::View. None if the broker is dead.
UniqueFd FetchView();

// A sysfs::View::ShowsNewFolder, which asks the broker.
bool ShowsNewFolder(uint64_t inode);

// A program image inherits RDMASHIM_POLICY, and the file may since have been edited or removed. One
// that is named anew must have the text that the sandbox obeys.
enum class Named : uint8_t { kMaybeInherited, kAnew };

// Tells the broker that a new program image runs in this process. `policy` is the path of the
// policy that the image was asked to run under, or null. If that is not the sandbox's,
// it becomes a further layer for this process and its descendants. That fails except in a job or a
// pod. Gives what FetchView would, to save a call.
bool JoinSandbox(const char* policy, Named named, UniqueFd& view, Text& error);

// The same for --device and --gpu, each followed by its value.
bool NarrowDevices(std::span<const char* const> options, Text& error);

// Whether one of this process's layers was read from that path.
bool ObeysPolicyAt(const char* path);

}  // namespace rdmashim::control
