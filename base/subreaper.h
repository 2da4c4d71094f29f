// The process that stands between PID 1 and its broker.
//
// PID 1 adopts every orphan, and a child that has executed a program always shows in wait(). So the
// broker's parent is a copy of PID 1 that has no exit signal and never executes.
#pragma once

namespace rdmashim {

// Reaps this process's children, and closes `ready` once it can do nothing else. Returns when none
// is left, or at once if it cannot be so restricted; the caller must then exit. Allocates nothing.
void KeepChildren(int ready);

}  // namespace rdmashim
