#include "tools/formats/parsing/source_cursor.h"

#include <algorithm>

namespace kvtrie {

void SourceCursor::skip(uint64_t count, uint64_t unit_bytes) {
  const bool fits = unit_bytes == 0 || count <= remaining() / unit_bytes;
  ran_out_ = ran_out_ || !fits;
  expect(fits, "it ends too early");
  offset_ += count * unit_bytes;
}

ByteView SourceCursor::bytes(size_t size) {
  constexpr size_t kAfterSkipBytes = 256;
  constexpr size_t kInSequenceBytes = 1 << 16;
  const uint64_t start = offset_;
  skip(size);
  if (start < window_offset_ || offset_ > window_offset_ + window_.size()) {
    const bool in_sequence = start >= window_offset_ && start <= window_offset_ + window_.size();
    const size_t wanted = in_sequence ? std::min(4 * window_.size(), kInSequenceBytes) : 0;
    window_.resize(std::min<uint64_t>(std::max({size, wanted, kAfterSkipBytes}), end_ - start));
    window_offset_ = start;
    file_.read(start, window_);
  }
  return ByteView(window_).subspan(start - window_offset_, size);
}

}  // namespace kvtrie
