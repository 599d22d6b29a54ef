#include "format/os/processors.h"

#include <sched.h>

#include <thread>

namespace kvtrie {

size_t usable_processors() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0
             ? static_cast<size_t>(CPU_COUNT(&allowed))
             : std::thread::hardware_concurrency();
}

}  // namespace kvtrie
