#include "format/records/chunk.h"

#include <algorithm>
#include <array>

namespace kvtrie {
namespace {

// This is the usual head size of recurrent states, whose columns then become the predictor's
// channels.
constexpr uint32_t kArrayRowValues = 128;

// Cuts by content fall every 160 KiB or so. The mask takes a gear hash's top bits, which depend on
// the last 64 bytes.
constexpr size_t kLeastChunkBytes = size_t{32} << 10;
constexpr size_t kMostChunkBytes = size_t{1} << 20;
constexpr uint64_t kCutMask = ~uint64_t{0} << (64 - 17);

// Any well-mixed numbers will do; these are the outputs of SplitMix64.
constexpr auto kGear = [] {
  std::array<uint64_t, 256> gear{};
  uint64_t state = 0;
  for (uint64_t& value : gear) {
    state += 0x9e3779b97f4a7c15;
    value = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    value ^= value >> 31;
  }
  return gear;
}();

size_t first_cut(ByteView bytes) {
  const size_t end = std::min(bytes.size(), kMostChunkBytes);
  uint64_t hash = 0;
  for (size_t i = kLeastChunkBytes; i < end; ++i) {
    hash = 2 * hash + kGear[bytes[i]];
    if ((hash & kCutMask) == 0) return i + 1;
  }
  return end;
}

std::vector<Chunk> cut_by_content(const Source& file, const Array& array) {
  std::vector<Chunk> chunks;
  Scratch<uint8_t> scratch;
  for (uint64_t done = 0; done < array.size_bytes;) {
    const uint64_t left = array.size_bytes - done;
    ByteSpan window = scratch.take(std::min<uint64_t>(left, 4 * kMostChunkBytes));
    file.read(array.offset + done, window);
    const size_t needed = window.size() == left ? 1 : kMostChunkBytes;
    while (window.size() >= needed) {
      const size_t size = first_cut(window);
      chunks.push_back({.size_bytes = static_cast<uint32_t>(size), .block = {}});
      window = window.subspan(size);
      done += size;
    }
  }
  return chunks;
}

}  // namespace

ChunkShape::ChunkShape(ElementType type, uint32_t size_bytes)
    : plane_{.type = type, .row_bytes = size_bytes} {
  const uint32_t row_bytes = kArrayRowValues * traits(type).unit_bytes;
  if (type != ElementType::kBytes && size_bytes % row_bytes == 0 &&
      size_bytes / row_bytes <= kMaxBlockRows) {
    plane_.row_bytes = row_bytes;
    rows_ = size_bytes / row_bytes;
  }
}

std::vector<Chunk> plan_chunks(const Source& file, const Array& array) {
  if (array.type == ElementType::kBytes) return cut_by_content(file, array);
  const uint64_t row_bytes = uint64_t{kArrayRowValues} * traits(array.type).unit_bytes;
  std::vector<Chunk> chunks;
  for (uint64_t left = array.size_bytes; left > 0; left -= chunks.back().size_bytes) {
    const uint64_t rows = std::min<uint64_t>(left / row_bytes, kMaxBlockRows);
    chunks.push_back(
        {.size_bytes = static_cast<uint32_t>(rows == 0 ? left : rows * row_bytes), .block = {}});
  }
  return chunks;
}

}  // namespace kvtrie
