#include "codec/aligned.h"

#include <sys/mman.h>

#include <new>

namespace kvtrie {
namespace {

constexpr size_t kCacheLineBytes = 64;
constexpr size_t kHugePageBytes = size_t{2} << 20;

size_t alignment_for(size_t size_bytes) {
  return size_bytes < kHugePageBytes ? kCacheLineBytes : kHugePageBytes;
}

}  // namespace

void* allocate_aligned(size_t size_bytes) {
  void* const memory = ::operator new(size_bytes, std::align_val_t{alignment_for(size_bytes)});
  if (size_bytes >= kHugePageBytes)
    madvise(memory, size_bytes / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
  return memory;
}

void free_aligned(void* memory, size_t size_bytes) {
  ::operator delete(memory, std::align_val_t{alignment_for(size_bytes)});
}

}  // namespace kvtrie
