#include "format/os/own_limits.h"

#include <sys/resource.h>
#include <unistd.h>

namespace kvtrie {

void limit_own_memory(uint64_t size_bytes) {
  const rlimit limit{.rlim_cur = size_bytes, .rlim_max = size_bytes};
  setrlimit(RLIMIT_DATA, &limit);
}

void disable_crash_reports() {
  const rlimit none{};
  setrlimit(RLIMIT_CORE, &none);
}

void set_watchdog(std::chrono::seconds time) { alarm(static_cast<unsigned>(time.count())); }

}  // namespace kvtrie
