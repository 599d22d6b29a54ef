#include "format/prefix_trie.h"

#include <algorithm>

#include "format/block_store.h"
#include "format/row_io.h"

namespace kvtrie {
namespace {

// Siblings can have one lead, if their first rows differ only in V or one of them is damaged. So
// that neither hides the other, a lead has variants, which differ in its low bits.
constexpr uint64_t kLeadVariants = 4;
// New segments are coded in batches of about this many blocks.
constexpr size_t kBatchBlocks = 1024;

// Rows of the section that equal rows of a stored segment.
struct Match {
  uint32_t row = 0;
  uint32_t count = 0;
  TriePlace end;
  Digest digest;
};

class Insertion {
 public:
  Insertion(ArchiveWriter& archive, Workers& workers, const Source& file, const Section& section,
            size_t section_index)
      : archive_(archive),
        workers_(workers),
        file_(file),
        section_(section),
        section_index_(section_index),
        shapes_(section.plane_shapes()),
        grid_(segment_grid(shapes_)),
        shape_key_(block_id_of({.planes = shapes_, .rows = 0}, {}).low) {}

  InsertedSection run() {
    while (row_ < section_.rows) {
      if (const Match child = follow_edge(); child.count != 0) {
        take(child);
        continue;
      }
      const Match found = section_.sliding ? find_anchor() : Match();
      store_until(found.count != 0 ? found.row : section_.rows);
      if (found.count != 0) {
        result_.spans.emplace_back();
        take(found);
      }
    }
    return std::move(result_);
  }

 private:
  TriePlace tip() const { return result_.spans.empty() ? TriePlace() : result_.spans.back().end; }

  void extend(TriePlace end, uint32_t rows) {
    if (++segments_ > kMaxSegmentsInSection) {
      fail(ErrorKind::kUnsupported,
           "a session of {} would lie in more than {} pieces; run `kvtrie compact` first",
           archive_.path().string(), kMaxSegmentsInSection);
    }
    if (result_.spans.empty()) result_.spans.emplace_back();
    result_.spans.back().end = end;
    result_.spans.back().rows += rows;
    row_ += rows;
  }

  void take(const Match& match) {
    extend(match.end, match.count);
    result_.shared_rows += match.count;
    result_.digest += match.digest;
    workers_.advance(match.count * section_.row_bytes());
  }

  // Leads and probes leave V out, since a transposed V is slow to read by the row. They only find
  // candidates; whole rows decide.
  uint64_t lead_of(uint32_t row) {
    uint64_t lead = shape_key_;
    for (const Plane& plane : section_.planes) {
      if (plane.role == PlaneRole::kValue) continue;
      const ByteSpan bytes = scratch_.take(plane.shape.row_bytes);
      gather_rows(file_, section_, plane, row, bytes);
      lead = checksum_of(bytes, lead);
    }
    return (lead & ~(2 * kLeadVariants - 1)) | 1;
  }

  // From the deepest K, which depends most on what came before.
  std::vector<uint64_t> probes_of(uint32_t first_row, uint32_t count) {
    const auto last_key =
        std::find_if(section_.planes.rbegin(), std::prev(section_.planes.rend()),
                     [](const Plane& plane) { return plane.role != PlaneRole::kValue; });
    const size_t row_bytes = last_key->shape.row_bytes;
    const ByteSpan rows = scratch_.take(count * row_bytes);
    gather_rows(file_, section_, *last_key, first_row, rows);
    std::vector<uint64_t> probes(count);
    for (uint32_t i = 0; i < count; ++i) {
      probes[i] = checksum_of(rows.subspan(i * row_bytes, row_bytes),
                              shape_key_ + position_of(first_row + i));
    }
    return probes;
  }

  uint32_t position_of(uint32_t row) const { return section_.first_position + row; }
  uint32_t rows_to_grid(uint32_t row) const {
    return std::min(grid_ - position_of(row) % grid_, section_.rows - row);
  }

  std::optional<TriePlace> look_up(IndexTable table, Digest key) {
    const std::optional<std::string> value = archive_.look_up(table, key);
    if (!value) return std::nullopt;
    ByteReader in(bytes_of(*value), "the index");
    return read_place(in);
  }

  // If no child matches, `free_lead_` is left as the lead that a new one should take.
  Match follow_edge() {
    const uint64_t lead = lead_of(row_);
    free_lead_ = 0;
    for (uint64_t variant = lead; variant - lead < 2 * kLeadVariants; variant += 2) {
      const std::optional<TriePlace> child = look_up(IndexTable::kEdges, edge_key(tip(), variant));
      if (!child) {
        if (free_lead_ == 0) free_lead_ = variant;
        continue;
      }
      if (!survives_damage([&] { archive_.read_segment(child->segment); }))
        restore_record(child->segment, variant);
      if (const Match found = match(child->segment, 0, row_, tip()); found.count != 0) return found;
    }
    if (free_lead_ == 0) free_lead_ = lead + 2 * (kLeadVariants - 1);
    return {};
  }

  // The file that a lost segment came from gives the very same record again.
  void restore_record(Digest id, uint64_t lead) {
    Segment segment = plan_segment(row_, rows_to_grid(row_), lead);
    segment.parent = tip();
    const std::vector<BandShape> bands = band_shapes(segment, shapes_);
    workers_.run(bands.size(), [&](size_t b, Workspace& space) {
      const BandShape& band = bands[b];
      segment.bands[b].block =
          block_id_of(band.shape, row_sums_of(band.shape, band.first_plane,
                                              gather(band.shape, band.first_plane, row_, space)));
    });
    if (digest_of(encode_segment(segment)) == id) archive_.put_segment(segment);
  }

  // The first stored stretch at or after the current row.
  Match find_anchor() {
    for (uint32_t first = row_; first < section_.rows; first += rows_to_grid(first)) {
      const std::vector<uint64_t> probes = probes_of(first, rows_to_grid(first));
      int attempts = 4;  // rows that agree in one plane alone must not cost a decode each
      for (uint32_t i = 0; i < probes.size() && attempts > 0; ++i) {
        const std::optional<TriePlace> place = look_up(IndexTable::kAnchors, anchor_key(probes[i]));
        if (!place || place->rows == 0) continue;
        const uint32_t at = place->rows - 1;
        const uint32_t back = std::min(at, first + i - row_);
        Match found = match(place->segment, at - back, first + i - back, std::nullopt);
        if (found.count == 0 && back != 0)
          found = match(place->segment, at, first + i, std::nullopt);
        if (found.count != 0) return found;
        --attempts;
      }
    }
    return {};
  }

  ByteView gather(const BlockShape& shape, uint32_t first_plane, uint32_t row,
                  Workspace& space) const {
    const ByteSpan content = space.content.take(shape.size_bytes());
    size_t offset = 0;
    for (size_t p = 0; p < shape.planes.size(); offset += shape.plane_bytes(p++)) {
      gather_rows(file_, section_, section_.planes[first_plane + p], row,
                  content.subspan(offset, shape.plane_bytes(p)));
    }
    return content;
  }

  // The row sums of as many rows, from `row` on, as equal the band's from `first` on.
  RowSums match_band(const BandShape& band, uint32_t first, uint32_t row, Workspace& space) {
    const BlockShape ours{.planes = band.shape.planes,
                          .rows = std::min(band.shape.rows - first, section_.rows - row)};
    const ByteView content = gather(ours, band.first_plane, row, space);
    RowSums sums = row_sums_of(ours, band.first_plane, content);
    if (ours.rows == band.shape.rows && block_id_of(ours, sums) == band.block) {
      store_block(archive_, band.block, ours, content, space);  // heals a bad copy
      return sums;
    }
    size_t equal = 0;
    survives_damage([&] {
      const RowSums stored = load_block(archive_, band, space).sums;
      equal = static_cast<size_t>(
          std::mismatch(sums.begin(), sums.end(), stored.begin() + first).first - sums.begin());
    });
    sums.resize(equal);
    return sums;
  }

  // A damaged segment matches nothing, so no new session comes to depend on it.
  Match match(Digest id, uint32_t first, uint32_t row, std::optional<TriePlace> parent) {
    std::vector<BandShape> bands;
    survives_damage([&] {
      const std::shared_ptr<const Segment> segment = archive_.read_segment(id);
      if (first < segment->rows && (!parent || segment->parent == *parent))
        bands = band_shapes(*segment, shapes_);
    });
    if (bands.empty()) return {};
    std::vector<RowSums> sums(bands.size());
    workers_.run(bands.size(), [&](size_t b, Workspace& space) {
      sums[b] = match_band(bands[b], first, row, space);
    });
    const auto count = static_cast<uint32_t>(std::ranges::min(sums, {}, &RowSums::size).size());
    Match found{.row = row, .count = count, .end = {id, first + count}, .digest = {}};
    for (const RowSums& band : sums)
      found.digest += rows_term(section_index_, row, std::span(band).first(count));
    return found;
  }

  Segment plan_segment(uint32_t row, uint32_t rows, uint64_t lead) {
    Segment segment{.parent = {},
                    .rows = rows,
                    .lead = lead,
                    .bands = plan_bands(shapes_, rows),
                    .anchors = {}};
    if (!section_.sliding) return segment;
    const std::vector<uint64_t> probes = probes_of(row, rows);
    for (uint32_t i = 0; i < rows; ++i) {
      if (i == 0 || i == rows - 1 || position_of(row + i) % kAnchorStride == 0) {
        segment.anchors.push_back({.row = i, .probe = probes[i]});
      }
    }
    return segment;
  }

  void store_until(uint32_t end_row) {
    struct Job {
      size_t segment;
      size_t band;
      BandShape shape;
      uint32_t row;
      Digest digest;
    };
    const uint32_t first_new_row = row_;
    while (row_ < end_row) {
      std::vector<Segment> segments;
      std::vector<Job> jobs;
      for (uint32_t row = row_; row < end_row && jobs.size() < kBatchBlocks;
           row += segments.back().rows) {
        segments.push_back(plan_segment(row, std::min(rows_to_grid(row), end_row - row),
                                        row == first_new_row ? free_lead_ : lead_of(row)));
        size_t band = 0;
        for (const BandShape& shape : band_shapes(segments.back(), shapes_)) {
          jobs.push_back({.segment = segments.size() - 1,
                          .band = band++,
                          .shape = shape,
                          .row = row,
                          .digest = {}});
        }
      }
      workers_.run(jobs.size(), [&](size_t j, Workspace& space) {
        Job& job = jobs[j];
        const ByteView content = gather(job.shape.shape, job.shape.first_plane, job.row, space);
        const RowSums sums = row_sums_of(job.shape.shape, job.shape.first_plane, content);
        const Digest id = segments[job.segment].bands[job.band].block =
            block_id_of(job.shape.shape, sums);
        job.digest = rows_term(section_index_, job.row, sums);
        store_block(archive_, id, job.shape.shape, content, space);
        workers_.advance(content.size());
      });
      for (const Job& job : jobs) result_.digest += job.digest;
      for (Segment& segment : segments) {
        segment.parent = tip();
        extend({archive_.put_segment(segment), segment.rows}, segment.rows);
      }
    }
  }

  ArchiveWriter& archive_;
  Workers& workers_;
  const Source& file_;
  const Section& section_;
  size_t section_index_;
  std::vector<PlaneShape> shapes_;
  uint32_t grid_;
  uint64_t shape_key_;
  Scratch<uint8_t> scratch_;
  InsertedSection result_;
  uint32_t row_ = 0;
  uint64_t free_lead_ = 0;
  size_t segments_ = 0;
};

}  // namespace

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

InsertedSection insert_section(ArchiveWriter& archive, Workers& workers, const Source& file,
                               const CacheLayout& layout, size_t section) {
  return Insertion(archive, workers, file, layout.sections[section], section).run();
}

}  // namespace kvtrie
