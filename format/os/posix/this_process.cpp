#include "format/os/this_process.h"

#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>

#include "format/os/posix/descriptor.h"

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
#ifdef __linux__
  const std::string folder = "/proc/self/fd/";
#else
  const std::string folder = "/dev/fd/";
#endif
  return folder + std::to_string(kFirstInheritedDescriptor + index);
}

std::filesystem::path user_cache_folder() {
  const char* const cache = std::getenv("XDG_CACHE_HOME");
  if (cache != nullptr && *cache != '\0') return cache;
  const char* const home = std::getenv("HOME");
  return home != nullptr && *home != '\0' ? std::filesystem::path(home) / ".cache" : "";
}

}  // namespace kvtrie
