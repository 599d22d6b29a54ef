#pragma once

#include "codec/bytes.h"

namespace kvtrie {

// Returns how much more memory this process can take: the least that the machine, its container
// and its own resource limits have left.
uint64_t available_memory_bytes();

// Zeroed memory that comes straight from the system, in huge pages where it has them. Those make a
// large buffer several times cheaper to touch for the first time, and no allocator reuses them.
class PageBuffer {
 public:
  // The buffer is empty if the system refuses `size_bytes`.
  explicit PageBuffer(size_t size_bytes);
  ~PageBuffer();
  PageBuffer(const PageBuffer&) = delete;
  PageBuffer& operator=(const PageBuffer&) = delete;

  ByteSpan bytes() const { return bytes_; }

 private:
  ByteSpan bytes_;
};

}  // namespace kvtrie
