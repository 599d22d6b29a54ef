#include "format/os/spool.h"

#include <algorithm>

namespace kvtrie {
namespace {

// A file of this size is kept in memory whatever is available, as decoding takes about as much.
constexpr uint64_t kMinMemoryBytes = uint64_t{32} << 20;
// This holds 8,192 tokens of an 8B model in f16, at 128 KiB a token.
constexpr uint64_t kMaxMemoryBytes = uint64_t{1} << 30;
// A spool takes at most a quarter of what is available, as the stream's reader needs memory too.
constexpr uint64_t kMemoryDivisor = 4;
// A piece takes a few milliseconds to send, so a cancellation is seen at once.
constexpr uint64_t kPieceBytes = uint64_t{8} << 20;

}  // namespace

uint64_t Spool::default_memory_bytes(uint64_t size_bytes) {
  if (size_bytes <= kMinMemoryBytes) return size_bytes;
  return std::clamp(available_memory_bytes() / kMemoryDivisor, kMinMemoryBytes, kMaxMemoryBytes);
}

Spool::Spool(uint64_t size_bytes, uint64_t memory_bytes, FileSystem& files)
    : size_bytes_(size_bytes), memory_(std::min(size_bytes, memory_bytes)) {
  if (memory_.bytes().size() == size_bytes) return;
  overflow_ = files.create(scratch_path());
  overflow_->allocate(size_bytes - memory_.bytes().size());
}

void Spool::write(uint64_t offset, ByteView bytes) {
  const ByteSpan memory = memory_.bytes();
  if (!overflow_) return MemorySink(memory).write(offset, bytes);
  const size_t head =
      offset < memory.size() ? std::min<uint64_t>(bytes.size(), memory.size() - offset) : 0;
  if (head != 0) MemorySink(memory).write(offset, bytes.first(head));
  if (head != bytes.size()) overflow_->write(offset + head - memory.size(), bytes.subspan(head));
}

void Spool::send(OutputStream& stream, const std::function<void()>& check_cancelled) const {
  const ByteView memory = memory_.bytes();
  for (uint64_t at = 0; at < memory.size(); at += kPieceBytes) {
    check_cancelled();
    stream.write_pages(memory.subspan(at, std::min(kPieceBytes, memory.size() - at)));
  }
  for (uint64_t at = memory.size(); at < size_bytes_; at += kPieceBytes) {
    check_cancelled();
    stream.write_from(*overflow_, at - memory.size(), std::min(kPieceBytes, size_bytes_ - at));
  }
}

}  // namespace kvtrie
