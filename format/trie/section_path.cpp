#include "format/trie/section_path.h"

#include <algorithm>

namespace kvtrie {

std::vector<Piece> pieces_of(Archive& archive, std::span<const Span> spans) {
  std::vector<Piece> pieces;
  uint32_t end_row = 0;
  for (const Span& span : spans) {
    const auto start = static_cast<ptrdiff_t>(pieces.size());
    end_row += span.rows;
    TriePlace place = span.end;
    for (uint32_t taken = 0; taken < span.rows;) {
      if (place.rows == 0) fail(ErrorKind::kCorrupt, "a span is longer than its path in the trie");
      if (pieces.size() == kMaxSegmentsInSection) {
        fail(ErrorKind::kUnsupported,
             "a session of {} lies in more than {} pieces, which is past the limit",
             archive.path().string(), kMaxSegmentsInSection);
      }
      std::shared_ptr<const Segment> segment = archive.read_segment(place.segment);
      if (place.rows > segment->rows) fail(ErrorKind::kCorrupt, "a span ends outside its segment");
      const uint32_t count = std::min(place.rows, span.rows - taken);
      taken += count;
      pieces.push_back({.id = place.segment,
                        .segment = segment,
                        .first = place.rows - count,
                        .count = count,
                        .row = end_row - taken});
      place = segment->parent;
    }
    std::reverse(pieces.begin() + start, pieces.end());
  }
  return pieces;
}

std::vector<Span> spans_of(std::span<const Piece> pieces) {
  std::vector<Span> spans;
  for (const Piece& piece : pieces) {
    const TriePlace before =
        piece.first == 0 ? piece.segment->parent : TriePlace{piece.id, piece.first};
    if (spans.empty() || spans.back().end != before) spans.emplace_back();
    spans.back().end = {piece.id, piece.first + piece.count};
    spans.back().rows += piece.count;
  }
  return spans;
}

void SectionPath::extend(TriePlace end, uint32_t count, const Archive& archive) {
  if (++segments > kMaxSegmentsInSection) {
    fail(ErrorKind::kUnsupported, Remedy::kCompact,
         "a session of {} would lie in more than {} pieces", archive.path().string(),
         kMaxSegmentsInSection);
  }
  if (spans.empty()) spans.emplace_back();
  spans.back().end = end;
  spans.back().rows += count;
  rows += count;
}

std::optional<TriePlace> find_place(Archive& archive, IndexTable table, Digest key) {
  const std::optional<std::string> value = archive.look_up(table, key);
  if (!value) return std::nullopt;
  ByteReader in(bytes_of(*value), "the index");
  return read_place(in);
}

}  // namespace kvtrie
