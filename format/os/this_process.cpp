#include "format/os/this_process.h"

#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>

#include "format/os/descriptor.h"

namespace kvtrie {

void set_environment(const char* name, const char* value) { setenv(name, value, 1); }

void set_environment_default(const char* name, const char* value) { setenv(name, value, 0); }

void limit_own_memory(uint64_t size_bytes) {
  const rlimit limit{.rlim_cur = size_bytes, .rlim_max = size_bytes};
  setrlimit(RLIMIT_DATA, &limit);
}

void disable_core_dumps() {
  const rlimit none{};
  setrlimit(RLIMIT_CORE, &none);
}

void set_watchdog(std::chrono::seconds time) { alarm(static_cast<unsigned>(time.count())); }

std::string inherited_file_path(size_t index) {
  return "/proc/self/fd/" + std::to_string(kFirstInheritedDescriptor + index);
}

}  // namespace kvtrie
