#include "tools/formats/parsing/skeleton_file.h"

#include <algorithm>

namespace kvtrie {

SkeletonFile::SkeletonFile(SessionReader& reader, const Session& session)
    : reader_(reader), size_bytes_(session.info.source_bytes) {
  reader.read_skeleton(session, *this);
  // Gaps too long for the skeleton are arrays of bytes, and may hold fields among their data.
  for (size_t a = 0; a < session.layout.arrays.size(); ++a) {
    if (session.layout.arrays[a].type != ElementType::kBytes) continue;
    uint64_t offset = session.layout.arrays[a].offset;
    for (const Chunk& chunk : session.chunks[a])
      parts_[std::exchange(offset, offset + chunk.size_bytes)].unread = chunk;
  }
}

void SkeletonFile::read(uint64_t offset, ByteSpan bytes) const {
  std::ranges::fill(bytes, 0xff);
  auto at = parts_.upper_bound(offset);
  if (at != parts_.begin()) --at;
  for (; at != parts_.end() && at->first < offset + bytes.size(); ++at) {
    auto& [start, part] = *at;
    const uint64_t begin = std::max(offset, start);
    const uint64_t end =
        std::min(offset + bytes.size(), start + part.bytes.size() + part.unread.size_bytes);
    if (begin >= end) continue;
    if (part.unread.size_bytes != 0) part = {.bytes = decode(part.unread)};
    std::copy_n(&part.bytes[begin - start], end - begin, &bytes[begin - offset]);
  }
}

Bytes SkeletonFile::decode(const Chunk& chunk) const try {
  Bytes bytes(chunk.size_bytes);
  MemorySink sink(bytes);
  reader_.read_array({.layout = opaque_layout(chunk.size_bytes), .chunks = {{chunk}}}, 0, 0, sink);
  return bytes;
} catch (const Error&) {
  damage_ = std::current_exception();
  throw;
}

}  // namespace kvtrie
