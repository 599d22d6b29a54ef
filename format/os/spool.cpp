#include "format/os/spool.h"

#include <algorithm>

#include "format/os/internal.h"

namespace kvtrie {
namespace {

// This is about what decoding takes anyway. More would not be quicker: a file system's cache can
// use large pages, and took less time to fill and send than memory of the process's own.
constexpr uint64_t kMaxMemoryBytes = uint64_t{32} << 20;
// A piece takes a few milliseconds to send, so a cancellation is seen at once.
constexpr uint64_t kPieceBytes = uint64_t{8} << 20;

}  // namespace

Spool::Spool(uint64_t size_bytes, FileSystem& files) {
  if (size_bytes > kMaxMemoryBytes) {
    file_ = files.create(scratch_path());
    file_->allocate(size_bytes);
    return;
  }
  file_ = create_memory_file(size_bytes);
  if (!file_) buffer_.resize(size_bytes);
}

void Spool::write(uint64_t offset, ByteView bytes) {
  file_ ? file_->write(offset, bytes) : MemorySink(buffer_).write(offset, bytes);
}

void Spool::send(OutputStream& stream, const std::function<void()>& check_cancelled) const {
  if (!file_) return stream.write(buffer_);
  for (uint64_t at = 0, size = file_->size(); at < size; at += kPieceBytes) {
    check_cancelled();
    stream.write_from(*file_, at, std::min(kPieceBytes, size - at));
  }
}

}  // namespace kvtrie
