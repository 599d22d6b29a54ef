#pragma once

#include <chrono>
#include <cstdint>

namespace kvtrie {

// A helper program, which reads files that may be hostile, limits itself with these. They need no
// other part of kvtrie, so it compiles own_limits.cpp alone.

// Makes allocations fail once the process has `size_bytes` in all. macOS may not enforce this.
void limit_own_memory(uint64_t size_bytes);
// After this, a crash leaves no core dump and shows no dialogue.
void disable_crash_reports();
// Ends the process after `time`, unless this is called again before then.
void set_watchdog(std::chrono::seconds time);

}  // namespace kvtrie
