#include "codec/aligned.h"

#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace kvtrie {
namespace {

constexpr size_t kLineBytes = 64;
constexpr size_t kHugePageBytes = size_t{2} << 20;

std::align_val_t alignment_for(size_t size_bytes) {
  return std::align_val_t{size_bytes < kHugePageBytes ? kLineBytes : kHugePageBytes};
}

}  // namespace

void* allocate_aligned(size_t size_bytes) {
  void* const memory = ::operator new(size_bytes, alignment_for(size_bytes));
#ifdef __linux__
  // This is only advice, so a refusal changes nothing.
  if (size_bytes >= kHugePageBytes) madvise(memory, size_bytes, MADV_HUGEPAGE);
#endif
  return memory;
}

void free_aligned(void* memory, size_t size_bytes) noexcept {
  ::operator delete(memory, alignment_for(size_bytes));
}

}  // namespace kvtrie
