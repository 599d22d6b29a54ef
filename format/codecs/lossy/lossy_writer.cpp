#include "format/codecs/lossy/lossy_writer.h"

#include <algorithm>

namespace kvtrie {

std::shared_ptr<const LoadedBasis> LossyWriter::basis(size_t index) {
  return load_basis(archive_, choice_.codings[index], rows_.source().shapes());
}

Segment LossyWriter::plan(size_t basis, uint32_t row, uint32_t count) const {
  return {.rows = count,
          .bands = {{.planes = static_cast<uint32_t>(rows_.source().shapes().size())}},
          .coding = choice_.codings[basis].moved_by(rows_.source().position_of(row))};
}

uint32_t LossyWriter::code(Segment& segment, uint32_t row,
                           const std::shared_ptr<const OpenSegment>& open_base,
                           SegmentDecoder* base, Workspace& space) {
  const SectionSource& source = rows_.source();
  const BandShape band = OpenSegment(segment, source.shapes(), open_base).bands.front();
  const std::shared_ptr<const LoadedBasis> used =
      load_basis(archive_, segment.coding, source.shapes());
  const uint32_t first_in_base = segment.coding.base.rows - 1;
  const LossyAids aids{.basis = used.get(),
                       .origin = segment.coding.origin,
                       .base = base != nullptr ? base->rows_for(band, first_in_base) : ByteView()};
  const ByteView coded = space.lossy.encode(
      band.shape, source.gather(band.shape, 0, row, space), aids,
      {.level = choice_.step_level,
       .last_age = source.section().rows - row - segment.rows,
       .least_quick_values = choice_.may_be_quick ? kLeastQuickValues : SIZE_MAX});
  const ByteSpan decoded = space.decoded.take(band.shape.size_bytes());
  space.lossy.decode_last(band.shape, decoded, aids);
  const RowSums sums = row_sums_of(band.shape, 0, decoded);
  if (base != nullptr) {
    const auto same =
        std::mismatch(sums.begin(), sums.end(), base->band(0).sums.begin() + first_in_base).first -
        sums.begin();
    if (same != 0) return static_cast<uint32_t>(same);
  }
  segment.lead = rows_.key_of(row, sums.front());
  for (uint32_t r = 0; r < segment.rows && source.section().sliding; ++r) {
    if (source.position_of(row + r) % kSourceStride != 0) continue;
    segment.anchors.push_back({.row = r, .probe = rows_.key_of(row + r, sums[r])});
    if (base != nullptr) continue;
    segment.anchors.push_back(
        {.row = r,
         .probe = rows_.source_hash(row + r, std::min(kSourceStride, segment.rows - r)).low});
  }
  segment.bands.front().block = block_id_of(band.shape, sums, band.chain);
  store_coded_block(archive_, segment.bands.front().block, coded, space);
  return 0;
}

std::vector<Segment> LossyWriter::store(uint32_t first_row, uint32_t end_row) {
  const SectionSource& source = rows_.source();
  std::vector<Segment> segments;
  for (uint32_t row = first_row; row < end_row; row += segments.back().rows) {
    const uint32_t count =
        std::min(rows_.grid() - source.position_of(row) % rows_.grid(), end_row - row);
    LossySource& made_from = segments.emplace_back(plan(0, row, count)).source;
    made_from = {.kl = choice_.kl, .rows = count};
    for (uint32_t at = row; at < row + count; at += rows_.rows_to_stride(at))
      made_from.hashes.push_back(
          rows_.source_hash(at, std::min(rows_.rows_to_stride(at), row + count - at)));
  }
  runtime_.workers.run(segments.size(), [&](size_t s, Workspace& space) {
    Segment& segment = segments[s];
    code(segment, segment.coding.origin.position - source.position_of(0), nullptr, nullptr, space);
    runtime_.progress.advance(segment.rows * source.section().row_bytes());
  });
  return segments;
}

uint32_t LossyWriter::refined_rows() {
  size_t rows = 0;
  for (size_t b = 1; b < choice_.codings.size(); ++b)
    rows = std::max(rows, basis(b)->first_age + basis(b)->age_levels.size());
  return static_cast<uint32_t>(rows);
}

std::vector<LossyWriter::Refinement> LossyWriter::refine_piece(
    const Piece& piece, const std::shared_ptr<const OpenSegment>& open, uint32_t first_row,
    Workspace& space) {
  const uint32_t rows = rows_.source().section().rows;
  SegmentDecoder base(archive_, *open, space.for_base());
  std::vector<Refinement> refinements;
  uint32_t row = std::max(piece.row, first_row);
  for (size_t b = choice_.codings.size(); b-- > 1;) {
    const uint32_t first_age = std::min(basis(b)->first_age, rows);
    const auto end_age =
        static_cast<uint32_t>(std::min<size_t>(first_age + basis(b)->age_levels.size(), rows));
    const uint32_t end = std::min(piece.row + piece.count, rows - first_age);
    // The piece may be of another profile, whose blocks can be larger.
    const uint32_t most_rows = lossy_grid(rows_.source().shapes(), basis(b)->layout);
    // A refinement is found by its first row, so that must differ from the base's.
    for (row = std::max(row, rows - end_age); row < end;) {
      const uint32_t offset = piece.first + row - piece.row;
      const uint32_t count = std::min(end - row, most_rows);
      Segment segment = plan(b, row, count);
      segment.parent = offset == 0 ? piece.segment->parent : TriePlace{piece.id, offset};
      segment.coding.base = {piece.id, offset + 1};
      const uint32_t same = code(segment, row, open, &base, space);
      if (same == 0) refinements.push_back({.segment = std::move(segment), .row = row});
      row += same == 0 ? count : same;
    }
  }
  return refinements;
}

std::vector<Piece> LossyWriter::refine(std::span<const Piece> pieces, uint32_t first_row) {
  std::vector<std::pair<const Piece*, std::shared_ptr<const OpenSegment>>> jobs;
  for (const Piece& piece : pieces) {
    if (piece.segment->coding.lossy && piece.row + piece.count > first_row)
      jobs.emplace_back(&piece, open_segment(archive_, *piece.segment, rows_.source().shapes()));
  }
  std::vector<std::vector<Refinement>> made(jobs.size());
  runtime_.workers.run(jobs.size(), [&](size_t j, Workspace& space) {
    made[j] = refine_piece(*jobs[j].first, jobs[j].second, first_row, space);
    runtime_.progress.check_cancelled();
  });
  std::vector<Piece> refined;
  for (const std::vector<Refinement>& of_piece : made) {
    for (const auto& [segment, row] : of_piece) {
      refined.push_back({.id = archive_.put_segment(segment),
                         .segment = std::make_shared<const Segment>(segment),
                         .count = segment.rows,
                         .row = row});
    }
  }
  return refined;
}

}  // namespace kvtrie
