#include "format/trie/section_path.h"

#include <algorithm>

namespace kvtrie {

void refuse_piece_count(const Archive& archive) {
  fail(ErrorKind::kUnsupported,
       "a session of {} lies in more than {} pieces, which is past the limit",
       archive.path().string(), kMaxSegmentsInSection);
}

std::string damage_in(const std::function<void()>& work) {
  try {
    work();
    return {};
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kCorrupt) throw;
    return error.what();
  }
}

void walk_up(Archive& archive, const Span& span, uint32_t end_row,
             const std::function<bool(const Piece&)>& visit) {
  TriePlace place = span.end;
  for (uint32_t taken = 0, pieces = 0; taken < span.rows; ++pieces) {
    if (place.rows == 0) fail(ErrorKind::kCorrupt, "{}", kSpanTooLong);
    if (pieces == kMaxSegmentsInSection) refuse_piece_count(archive);
    const std::shared_ptr<const Segment> segment = archive.read_segment(place.segment);
    if (place.rows > segment->rows) fail(ErrorKind::kCorrupt, "{}", kSpanEndsOutside);
    const uint32_t count = std::min(place.rows, span.rows - taken);
    taken += count;
    if (!visit({.id = place.segment,
                .segment = segment,
                .first = place.rows - count,
                .count = count,
                .row = end_row - taken}))
      return;
    place = segment->parent;
  }
}

std::vector<Piece> pieces_of(Archive& archive, std::span<const Span> spans, uint32_t first_row) {
  std::vector<Piece> pieces;
  uint32_t end_row = 0;
  for (const Span& span : spans) {
    const auto start = static_cast<ptrdiff_t>(pieces.size());
    end_row += span.rows;
    if (end_row <= first_row) continue;
    walk_up(archive, span, end_row, [&](const Piece& piece) {
      if (pieces.size() == kMaxSegmentsInSection) refuse_piece_count(archive);
      return pieces.emplace_back(piece).row > first_row;
    });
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

void SectionPath::require_room(size_t pieces, const Archive& archive) const {
  if (segments + pieces > kMaxSegmentsInSection) {
    fail(ErrorKind::kUnsupported, Remedy::kCompact,
         "a session of {} would lie in more than {} pieces", archive.path().string(),
         kMaxSegmentsInSection + 1 - pieces);
  }
}

void SectionPath::extend(TriePlace end, uint32_t count, const Archive& archive) {
  require_room(1, archive);
  ++segments;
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
