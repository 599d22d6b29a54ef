#include "format/container/freed_space.h"

#include <algorithm>

#include "format/container/header.h"

namespace kvtrie {

ByteRange ByteRange::whole_sectors() const {
  const uint64_t first = (begin + kSectorBytes - 1) / kSectorBytes * kSectorBytes;
  return {.begin = first, .end = std::max(first, end / kSectorBytes * kSectorBytes)};
}

FreedSpace FreedSpace::around(std::vector<ByteRange> kept, uint64_t end) {
  std::ranges::sort(kept, {}, &ByteRange::begin);
  kept.push_back({.begin = end, .end = end});
  FreedSpace freed;
  uint64_t offset = kFirstRecordOffset;
  for (const ByteRange& range : kept) {
    if (range.begin > offset) freed.ranges.push_back({.begin = offset, .end = range.begin});
    offset = std::max(offset, range.end);
  }
  return freed;
}

FreedSpace FreedSpace::decode(ByteView payload, uint64_t offset) {
  ByteReader in(payload, "the list of freed space");
  FreedSpace freed{.removals = in.varint()};
  uint64_t end = kFirstRecordOffset;
  for (uint64_t left = in.varint(); left != 0; --left) {
    const uint64_t begin = end + in.bounded(offset - end, "distance to a range");
    end = begin + in.bounded(offset - begin, "size of a range");
    freed.ranges.push_back({.begin = begin, .end = end});
  }
  in.finish();
  return freed;
}

Bytes FreedSpace::encode() const {
  Bytes payload;
  ByteWriter out(payload);
  out.varint(removals);
  out.varint(ranges.size());
  uint64_t end = kFirstRecordOffset;
  for (const ByteRange& range : ranges) {
    out.varint(range.begin - std::exchange(end, range.end));
    out.varint(range.size_bytes());
  }
  return payload;
}

bool FreedSpace::contains(uint64_t offset) const {
  return covers({.begin = offset, .end = offset + 1});
}

bool FreedSpace::covers(ByteRange range) const {
  auto next = std::ranges::upper_bound(ranges, range.begin, {}, &ByteRange::end);
  for (; range.begin < range.end && next != ranges.end() && next->begin <= range.begin; ++next)
    range.begin = next->end;
  return range.begin >= range.end;
}

uint64_t FreedSpace::hole_bytes() const {
  uint64_t total = 0;
  for (const ByteRange& range : ranges) total += range.whole_sectors().size_bytes();
  return total;
}

}  // namespace kvtrie
