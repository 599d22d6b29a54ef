#include "format/os/this_process.h"

#include <cstdlib>

namespace kvtrie {

void set_environment(const char* name, const char* value) { setenv(name, value, 1); }

void set_environment_default(const char* name, const char* value) { setenv(name, value, 0); }

std::filesystem::path user_cache_folder() {
  const char* const cache = std::getenv("XDG_CACHE_HOME");
  if (cache != nullptr && *cache != '\0') return cache;
  const char* const home = std::getenv("HOME");
  return home != nullptr && *home != '\0' ? std::filesystem::path(home) / ".cache" : "";
}

}  // namespace kvtrie
