#pragma once

#include <atomic>

namespace kvtrie {

// These are for a program's `main`. A library leaves signals to its host.

// Returns a flag that the first Ctrl-C, request to terminate or hang-up sets, so that the program
// can undo its work. The same signal again, a moment later or more, ends the process at once. A
// signal that the process was started to ignore, as under nohup, stays ignored. From now on a
// closed pipe and the limit on a file's size are errors of the write that meets them.
const std::atomic<bool>& catch_interrupts();

// If the flag was set, ends the process by the signal that set it, so that a calling script stops
// too.
void reraise_interrupt();

}  // namespace kvtrie
