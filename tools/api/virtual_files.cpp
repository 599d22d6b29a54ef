#include "tools/api/virtual_files.h"

#include <algorithm>

#include "codec/error.h"

namespace kvtrie {

PiecesSource::PiecesSource(std::span<const std::span<const std::byte>> pieces) : pieces_(pieces) {
  uint64_t end = 0;
  for (const std::span<const std::byte> piece : pieces) ends_.push_back(end += piece.size());
}

void PiecesSource::read(uint64_t offset, ByteSpan bytes) const {
  if (offset > size() || bytes.size() > size() - offset)
    fail(ErrorKind::kCorrupt, "the bytes end too early");
  for (auto i = static_cast<size_t>(std::ranges::upper_bound(ends_, offset) - ends_.begin());
       !bytes.empty(); ++i) {
    const std::span<const std::byte> rest = pieces_[i].last(ends_[i] - offset);
    const size_t count = std::min(rest.size(), bytes.size());
    std::copy_n(rest.begin(), count, std::as_writable_bytes(bytes).begin());
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void VirtualFile::check_range(uint64_t offset, size_t size) const {
  if (offset > size_bytes_ || size > size_bytes_ - offset)
    fail(ErrorKind::kCorrupt, "{} ends too early", name_.string());
}

void RemoteFile::read(uint64_t offset, ByteSpan bytes) const {
  check_range(offset, bytes.size());
  if (!bytes.empty()) reader_.read(offset, std::as_writable_bytes(bytes));
}

void RemoteFile::write(uint64_t /*offset*/, ByteView /*bytes*/) {
  fail(ErrorKind::kUnsupported, "{} can only be read", path().string());
}

void BufferFile::read(uint64_t offset, ByteSpan bytes) const {
  check_range(offset, bytes.size());
  MemorySource(buffer_).read(offset, bytes);
}

void BufferFile::write(uint64_t offset, ByteView bytes) {
  const uint64_t end = offset + bytes.size();
  if (end > buffer_.size()) fail(ErrorKind::kUnsupported, "a chunk does not fit its buffer");
  MemorySink(buffer_).write(offset, bytes);
  for (uint64_t size = size_bytes_; size < end && !size_bytes_.compare_exchange_weak(size, end);) {
  }
}

}  // namespace kvtrie
