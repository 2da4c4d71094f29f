// The subreaper (see PR_SET_CHILD_SUBREAPER) that stands between PID 1 and its broker. `ps` shows
// it as rdmashim-keeper.
//
// PID 1 adopts every orphan, and a child that has executed a program always shows in wait(). So the
// broker is adopted by a copy of PID 1 that has no exit signal and never executes.
#pragma once

namespace rdmashim {

// Reaps this process's children, and closes `ready` once it can do nothing else. Returns when none
// is left, or at once if it cannot be so restricted; the caller must then exit. Allocates nothing.
void BecomeSubreaper(int ready);

}  // namespace rdmashim
