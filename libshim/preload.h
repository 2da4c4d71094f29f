// Keeps the shim in the programs that this one starts, whatever environment it gives them.
//
// The shim is added to LD_PRELOAD with "::" after it, which the loader takes for empty names. By
// that mark the new program's shim takes itself out again, so that the program sees just the
// environment that it was given.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

namespace rdmashim::shim {

// Stands in for getenv, which does not work before libc's constructor has run.
const char* Variable(char* const* environment, std::string_view name);

// For the constructor. `library` is the path by which the loader found the shim.
void SetUpPreload(const char* library, char** environment);

// Whether a program with this environment would not load the shim, although it is within reach.
bool LacksShim(char* const* environment);

// The room that WithShim needs, in bytes.
size_t RoomWithShim(char* const* environment);
// A copy of the environment that has the shim.
char** WithShim(char* const* environment, void* room);

// The same two for a shell's command, which puts the shim back for what the shell starts.
size_t RoomWithShim(const char* command);
const char* WithShim(const char* command, void* room);

}  // namespace rdmashim::shim
