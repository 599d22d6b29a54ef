#pragma once

// Space is freed in place by committing a list of the ranges that no longer count, and then
// punching holes in them (spec, "Freed space"). Records that stay never move.

#include <unordered_set>
#include <vector>

#include "codec/error.h"
#include "format/container/record.h"

namespace kvtrie {

struct ByteRange {
  uint64_t begin = 0;
  uint64_t end = 0;

  // Returns the whole sectors within it. Only those are punched, so no live byte is ever rewritten.
  ByteRange whole_sectors() const;
  uint64_t size_bytes() const { return end - begin; }
};

// This is the payload of a free record.
struct FreedSpace {
  uint64_t removals = 0;          // This many removal records lay in the ranges.
  std::vector<ByteRange> ranges;  // These are in order, and do not overlap.

  // Returns all that lies between the header and `end`, and in none of the kept ranges.
  static FreedSpace around(std::vector<ByteRange> kept, uint64_t end);
  // Throws if the payload is malformed, or if a range does not end by the record's `offset`.
  static FreedSpace decode(ByteView payload, uint64_t offset);
  Bytes encode() const;

  bool contains(uint64_t offset) const;
  bool covers(ByteRange range) const;
  uint64_t hole_bytes() const;
};

// These are the ids of the records that sessions need, beside their own.
struct LiveRecords {
  using Ids = std::unordered_set<Digest, DigestHash>;
  Ids blocks;
  Ids segments;
  Ids profiles;
};

// A reader throws this when a record has been freed since it opened the archive. That is no damage,
// so the kind is kIo.
class FreedError : public Error {
 public:
  explicit FreedError(const std::filesystem::path& path)
      : Error(ErrorKind::kIo,
              fmt::format("a session was evicted from {} while it was being read; try again",
                          path.string())) {}
};

// Runs `work`, which must open the archive anew, until nothing is freed beneath it.
template <class Work>
auto retry_if_freed(const Work& work) {
  // Each failure takes another eviction, so a reader that loses this often cannot keep up.
  constexpr int kMostAttempts = 100;
  for (int attempt = 1;; ++attempt) {
    try {
      return work();
    } catch (const FreedError&) {
      if (attempt == kMostAttempts) throw;
    }
  }
}

}  // namespace kvtrie
