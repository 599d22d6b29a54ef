#include "format/prefix_trie.h"

#include <algorithm>

#include "format/segment_writer.h"

namespace kvtrie {
namespace {

// Siblings can have one lead, if their first rows differ only in V or one of them is damaged. So
// that neither hides the other, a lead has variants, which differ in its low bits.
constexpr uint64_t kLeadVariants = 4;

// Rows of the section that equal rows of a stored segment.
struct Match {
  uint32_t row = 0;
  uint32_t count = 0;
  TriePlace end;
  Digest digest;
};

// The child that matches, or else the lead that a new child should take.
struct Edge {
  Match match;
  uint64_t free_lead = 0;
};

class Insertion {
 public:
  Insertion(ArchiveWriter& archive, Workers& workers, const Source& file, const Section& section,
            const SectionPlan& plan)
      : archive_(archive),
        workers_(workers),
        section_(section),
        section_index_(plan.index),
        source_(file, section),
        writer_(archive, workers, source_, plan) {}

  InsertedSection run() {
    while (row_ < section_.rows) {
      const Edge edge = follow_edge();
      if (edge.match.count != 0) {
        take(edge.match);
        continue;
      }
      const Match found = section_.sliding ? find_anchor() : Match();
      store_until(found.count != 0 ? found.row : section_.rows, edge.free_lead);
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

  uint64_t lead_of(uint32_t row) {
    return (source_.hash_of_keys(row) & ~(2 * kLeadVariants - 1)) | 1;
  }

  std::optional<TriePlace> look_up(IndexTable table, Digest key) {
    const std::optional<std::string> value = archive_.look_up(table, key);
    if (!value) return std::nullopt;
    ByteReader in(bytes_of(*value), "the index");
    return read_place(in);
  }

  Edge follow_edge() {
    const uint64_t lead = lead_of(row_);
    std::optional<uint64_t> free_lead;
    for (uint64_t variant = lead; variant - lead < 2 * kLeadVariants; variant += 2) {
      const std::optional<TriePlace> child = look_up(IndexTable::kEdges, edge_key(tip(), variant));
      if (!child) {
        free_lead = free_lead.value_or(variant);
        continue;
      }
      if (!survives_damage([&] { archive_.read_segment(child->segment); }))
        restore_record(child->segment, variant);
      if (const Match found = match(child->segment, 0, row_, tip()); found.count != 0)
        return {.match = found};
    }
    return {.free_lead = free_lead.value_or(lead + 2 * (kLeadVariants - 1))};
  }

  // The row sums of each band, for so many rows from `row` on.
  std::vector<RowSums> sums_of(std::span<const BandShape> bands, uint32_t row, uint32_t rows) {
    std::vector<RowSums> sums(bands.size());
    workers_.run(bands.size(), [&](size_t b, Workspace& space) {
      const BlockShape shape{.planes = bands[b].shape.planes, .rows = rows};
      sums[b] = row_sums_of(shape, bands[b].first_plane,
                            source_.gather(shape, bands[b].first_plane, row, space));
    });
    return sums;
  }

  // The file that a lost segment came from gives the very same record again, if the segment had
  // today's profile and level, or none.
  void restore_record(Digest id, uint64_t lead) {
    Segment segment = source_.plan_segment(row_, source_.rows_to_grid(row_), lead);
    segment.parent = tip();
    const std::vector<BandShape> bands = band_shapes(segment, source_.shapes());
    const std::vector<RowSums> sums = sums_of(bands, row_, segment.rows);
    for (const Coding& coding : {Coding(), writer_.coding_at(row_)}) {
      segment.coding = coding;
      Digest chain = OpenSegment(segment, source_.shapes(), nullptr).bands.front().chain;
      for (size_t b = 0; b < bands.size(); ++b) {
        segment.bands[b].block = block_id_of(bands[b].shape, sums[b], chain);
        if (chain) chain = segment.bands[b].block;
      }
      if (digest_of(encode_segment(segment)) == id) archive_.put_segment(segment);
    }
  }

  // The first stored stretch at or after the current row.
  Match find_anchor() {
    for (uint32_t first = row_; first < section_.rows; first += source_.rows_to_grid(first)) {
      const std::vector<uint64_t> probes = source_.probes_of(first, source_.rows_to_grid(first));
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

  // Ids decide, so nothing is decoded. If it is the same, its bad blocks are healed.
  bool equals_whole(const OpenSegment& stored, const std::vector<RowSums>& sums, uint32_t row) {
    if (sums.front().size() != stored.rows()) return false;
    for (size_t b = 0; b < sums.size(); ++b) {
      const BandShape& band = stored.bands[b];
      if (block_id_of(band.shape, sums[b], band.chain) != band.block) return false;
    }
    std::atomic<bool> good = true;
    workers_.run(sums.size(), [&](size_t b, Workspace& space) {
      if (!has_good_block(archive_, stored.bands[b].block, space)) good = false;
    });
    if (!good) writer_.heal(stored, row);
    return true;
  }

  // Cuts each band's sums down to those that equal the stored ones from `first` on.
  void keep_equal(const OpenSegment& stored, uint32_t first, std::vector<RowSums>& sums) {
    const std::vector<BandRun> runs = stored.runs();
    workers_.run(runs.size(), [&](size_t r, Workspace& space) {
      const bool sound = survives_damage([&] {
        SegmentDecoder decoder(archive_, stored, space);
        for (size_t b = runs[r].first; b < runs[r].end; ++b) {
          RowSums& ours = sums[b];
          ours.erase(
              std::mismatch(ours.begin(), ours.end(), decoder.band(b).sums.begin() + first).first,
              ours.end());
          if (ours.empty()) return;
        }
      });
      if (!sound) sums[runs[r].first].clear();
    });
  }

  // A damaged segment matches nothing, so no new session comes to depend on it.
  Match match(Digest id, uint32_t first, uint32_t row, std::optional<TriePlace> parent) {
    std::shared_ptr<const OpenSegment> stored;
    survives_damage([&] {
      const std::shared_ptr<const Segment> segment = archive_.read_segment(id);
      if (first >= segment->rows || (parent && segment->parent != *parent)) return;
      auto open = open_segment(archive_, *segment, source_.shapes());
      if (writer_.stands_on_good_blocks(*open)) stored = std::move(open);
    });
    if (!stored) return {};
    std::vector<RowSums> sums =
        sums_of(stored->bands, row, std::min(stored->rows() - first, section_.rows - row));
    if (!equals_whole(*stored, sums, row)) keep_equal(*stored, first, sums);
    const auto count = static_cast<uint32_t>(std::ranges::min(sums, {}, &RowSums::size).size());
    Match found{.row = row, .count = count, .end = {id, first + count}, .digest = {}};
    for (const RowSums& band : sums)
      found.digest += rows_term(section_index_, row, std::span(band).first(count));
    return found;
  }

  void store_until(uint32_t end_row, uint64_t first_lead) {
    const uint32_t first_row = row_;
    while (row_ < end_row) {
      for (NewSegment& fresh : writer_.store(row_, end_row)) {
        fresh.segment.parent = tip();
        fresh.segment.lead = row_ == first_row ? first_lead : lead_of(row_);
        result_.digest += fresh.digest;
        extend({archive_.put_segment(fresh.segment), fresh.segment.rows}, fresh.segment.rows);
      }
    }
  }

  ArchiveWriter& archive_;
  Workers& workers_;
  const Section& section_;
  size_t section_index_;
  SectionSource source_;
  SegmentWriter writer_;
  InsertedSection result_;
  uint32_t row_ = 0;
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
                               const Section& section, const SectionPlan& plan) {
  return Insertion(archive, workers, file, section, plan).run();
}

}  // namespace kvtrie
