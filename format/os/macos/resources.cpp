#include "format/os/resources.h"

#include <pthread/qos.h>
#include <sys/resource.h>
#include <sys/sysctl.h>
#include <sys/syslimits.h>

#include <algorithm>
#include <thread>

#include "format/os/processors.h"

namespace kvtrie {
namespace {

// Returns 0 if there is no such value. Those of 32 bits fill the low half.
uint64_t system_value(const char* name) {
  uint64_t value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}

}  // namespace

size_t usable_processors() { return std::thread::hardware_concurrency(); }

// The level is the percentage of memory that is free, as `memory_pressure` reports it.
uint64_t available_memory() {
  return system_value("hw.memsize") / 100 * system_value("kern.memorystatus_level");
}

uint64_t allocatable_memory() { return UINT64_MAX; }

std::optional<std::filesystem::path> memory_folder() { return std::nullopt; }

// The hard limit is usually infinite, but no more than OPEN_MAX can be asked for.
uint64_t raise_open_file_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t most = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, OPEN_MAX));
  const rlimit raised{.rlim_cur = most, .rlim_max = limit.rlim_max};
  return setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur : limit.rlim_cur;
}

// A thread's stack has only 512 KiB here.
void economise_on_threads() {}

void lower_thread_priority() { pthread_set_qos_class_self_np(QOS_CLASS_UTILITY, 0); }

}  // namespace kvtrie
