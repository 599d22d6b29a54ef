#pragma once

#include <cstddef>
#include <vector>

namespace kvtrie {

// These allocate and free memory that begins on a cache line, so that no vector that is loaded from
// it spans two. A large allocation gets huge pages where the system has them, since touching the
// small pages of a profile takes longer than decoding it.
void* allocate_aligned(size_t size_bytes);
void free_aligned(void* memory, size_t size_bytes) noexcept;

template <class T>
struct AlignedAllocator {
  using value_type = T;

  AlignedAllocator() = default;
  template <class Other>
  explicit AlignedAllocator(const AlignedAllocator<Other>& /*other*/) {}

  T* allocate(size_t count) { return static_cast<T*>(allocate_aligned(count * sizeof(T))); }
  void deallocate(T* memory, size_t count) { free_aligned(memory, count * sizeof(T)); }
  bool operator==(const AlignedAllocator&) const = default;
};

template <class T>
using AlignedVector = std::vector<T, AlignedAllocator<T>>;

}  // namespace kvtrie
