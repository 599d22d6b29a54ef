#include "format/os/memory.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>

namespace kvtrie {
namespace {

namespace fs = std::filesystem;

// Returns the number that follows the word `key` in the file, or with no key its first word.
std::optional<uint64_t> number_in(const fs::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  uint64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

uint64_t left_of(uint64_t limit, uint64_t used) { return limit - std::min(limit, used); }

uint64_t left_by_resource_limit(int resource, std::string_view usage_key) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return UINT64_MAX;
  return left_of(limit.rlim_cur, number_in("/proc/self/status", usage_key).value_or(0) << 10);
}

// The limit of any control group above the process counts. Cached files are not counted as used,
// since the kernel drops them when it needs their room.
uint64_t left_by_control_groups() {
  uint64_t left = UINT64_MAX;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool is_v2 = line.starts_with("0::");
    if (!is_v2 && line.find(":memory:") == std::string::npos) continue;
    const fs::path root = is_v2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    const fs::path own = line.substr(line.find(':', line.find(':') + 1) + 1);
    for (fs::path group = own.relative_path();; group = group.parent_path()) {
      if (const auto limit =
              number_in(root / group / (is_v2 ? "memory.max" : "memory.limit_in_bytes"))) {
        const auto used = number_in(root / group / "memory.stat", is_v2 ? "anon" : "total_rss");
        left = std::min(left, left_of(*limit, used.value_or(0)));
      }
      if (group.empty()) break;
    }
  }
  return left;
}

}  // namespace

uint64_t available_memory_bytes() {
  return std::min({number_in("/proc/meminfo", "MemAvailable:").value_or(0) << 10,
                   left_by_control_groups(), left_by_resource_limit(RLIMIT_DATA, "VmData:"),
                   left_by_resource_limit(RLIMIT_AS, "VmSize:")});
}

PageBuffer::PageBuffer(size_t size_bytes) {
  void* const start =
      mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return;
  madvise(start, size_bytes, MADV_HUGEPAGE);
  bytes_ = {static_cast<uint8_t*>(start), size_bytes};
}

PageBuffer::~PageBuffer() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

}  // namespace kvtrie
