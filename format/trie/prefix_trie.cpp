#include "format/trie/prefix_trie.h"

#include <algorithm>

#include "format/trie/segment_writer.h"

namespace kvtrie {
namespace {

// Siblings can have one lead, if their first rows differ only in V or one of them is damaged. So
// that neither hides the other, a lead has variants, which differ in its low bits.
constexpr uint64_t kLeadVariants = 4;

// A match is rows of the section that equal rows of a stored segment.
struct Match {
  uint32_t row = 0;
  uint32_t count = 0;
  TriePlace end;
  Digest digest;
};

// An edge is the child that matches, or else the lead that a new child should take.
struct Edge {
  Match match;
  uint64_t free_lead = 0;
};

class Insertion {
 public:
  Insertion(ArchiveWriter& archive, Runtime& runtime, SectionSource& source,
            const SectionPlan& plan, uint32_t end_row, SectionPath& path)
      : archive_(archive),
        runtime_(runtime),
        plan_(plan),
        source_(source),
        writer_(archive, runtime, source, plan),
        end_row_(end_row),
        path_(path) {}

  void run() {
    while (path_.rows < end_row_) {
      const Edge edge = follow_edge();
      if (edge.match.count != 0) {
        take(edge.match);
        continue;
      }
      const Match found = source_.section().sliding ? find_anchor() : Match();
      store_until(found.count != 0 ? found.row : end_row_, edge.free_lead);
      if (found.count != 0) {
        path_.spans.emplace_back();
        take(found);
      }
    }
  }

 private:
  // Returns the number of rows up to the next place where a segment must end.
  uint32_t rows_from(uint32_t row) const {
    return std::min(source_.rows_to_grid(row), end_row_ - row);
  }

  void take(const Match& match) {
    path_.extend(match.end, match.count, archive_);
    path_.shared_rows += match.count;
    path_.digest += match.digest;
    runtime_.progress.advance(match.count * source_.section().row_bytes());
  }

  uint64_t lead_of(uint32_t row) {
    return (source_.hash_of_keys(row) & ~(2 * kLeadVariants - 1)) | 1;
  }

  Edge follow_edge() {
    const uint64_t lead = lead_of(path_.rows);
    std::optional<uint64_t> free_lead;
    for (uint64_t variant = lead; variant - lead < 2 * kLeadVariants; variant += 2) {
      const std::optional<TriePlace> child =
          find_place(archive_, IndexTable::kEdges, edge_key(path_.tip(), variant));
      if (!child) {
        free_lead = free_lead.value_or(variant);
        continue;
      }
      if (!survives_damage([&] { archive_.read_segment(child->segment); }))
        restore_record(child->segment, variant);
      if (const Match found = match(child->segment, 0, path_.rows, path_.tip()); found.count != 0)
        return {.match = found};
    }
    return {.free_lead = free_lead.value_or(lead + 2 * (kLeadVariants - 1))};
  }

  // Returns the row sums of each band, for `rows` rows from `row` on.
  std::vector<RowSums> sums_of(std::span<const BandShape> bands, uint32_t row, uint32_t rows) {
    std::vector<RowSums> sums(bands.size());
    runtime_.workers.run(bands.size(), [&](size_t b, Workspace& space) {
      const BlockShape shape{.planes = bands[b].shape.planes, .rows = rows};
      sums[b] = row_sums_of(shape, bands[b].first_plane,
                            source_.gather(shape, bands[b].first_plane, row, space));
    });
    return sums;
  }

  // The file that a lost segment came from gives the very same record again, if the segment had
  // today's profile and coding level, or none.
  void restore_record(Digest id, uint64_t lead) {
    const uint32_t rows = rows_from(path_.rows);
    for (Segment segment :
         {source_.plan_segment(path_.rows, rows, 0), writer_.plan_alone(path_, path_.rows, rows)}) {
      segment.parent = path_.tip();
      segment.lead = lead;
      const std::vector<BandShape> bands = OpenSegment(segment, source_.shapes(), nullptr).bands;
      const std::vector<RowSums> sums = sums_of(bands, path_.rows, rows);
      Digest chain = bands.front().chain;
      for (size_t b = 0; b < bands.size(); ++b) {
        segment.bands[b].block = block_id_of(bands[b].shape, sums[b], chain);
        if (chain) chain = segment.bands[b].block;
      }
      if (digest_of(encode_segment(segment)) == id) archive_.put_segment(segment);
    }
  }

  // Returns the first stored stretch of rows at or after the current row.
  Match find_anchor() {
    for (uint32_t first = path_.rows; first < end_row_; first += rows_from(first)) {
      const std::vector<uint64_t> probes = source_.probes_of(first, rows_from(first));
      int attempts = 4;  // rows that agree in one plane alone must not cost a decode each
      for (uint32_t i = 0; i < probes.size() && attempts > 0; ++i) {
        const std::optional<TriePlace> place =
            find_place(archive_, IndexTable::kAnchors, anchor_key(probes[i]));
        if (!place || place->rows == 0) continue;
        const uint32_t at = place->rows - 1;
        const uint32_t back = std::min(at, first + i - path_.rows);
        Match found = match(place->segment, at - back, first + i - back, std::nullopt);
        if (found.count == 0 && back != 0)
          found = match(place->segment, at, first + i, std::nullopt);
        if (found.count != 0) return found;
        --attempts;
      }
    }
    return {};
  }

  // Returns whether the rows are all of the segment's. Block ids decide, so nothing is decoded. If
  // they are, the segment's bad blocks are healed.
  bool equals_whole(const OpenSegment& stored, const std::vector<RowSums>& sums, uint32_t row) {
    if (sums.front().size() != stored.rows()) return false;
    for (size_t b = 0; b < sums.size(); ++b) {
      const BandShape& band = stored.bands[b];
      if (block_id_of(band.shape, sums[b], band.chain) != band.block) return false;
    }
    std::vector<Digest> blocks(stored.bands.size());
    std::ranges::transform(stored.bands, blocks.begin(), &BandShape::block);
    if (!GoodBlocks(archive_, runtime_).have(std::move(blocks))) writer_.heal(stored, row);
    return true;
  }

  // Cuts each band's sums down to those that equal the stored ones from `first` on.
  void keep_equal(const OpenSegment& stored, uint32_t first, std::vector<RowSums>& sums) {
    const std::vector<BandRun> runs = stored.runs();
    runtime_.workers.run(runs.size(), [&](size_t r, Workspace& space) {
      const bool sound = survives_damage([&] {
        SegmentDecoder decoder(archive_, stored, space, nullptr, plan_.model);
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

  // Sharing must not make a session lossy, or make it need a model that it would not.
  bool can_share(const Coding& coding, uint32_t row) const {
    if (!coding.is_modelled()) return !coding.lossy;
    return plan_.model != nullptr && coding.run.model == plan_.identity.key() &&
           coding.origin.position == row;
  }

  // A damaged segment matches nothing, so no new session comes to depend on it.
  Match match(Digest id, uint32_t first, uint32_t row, std::optional<TriePlace> parent) {
    std::shared_ptr<const OpenSegment> stored;
    survives_damage([&] {
      const std::shared_ptr<const Segment> segment = archive_.read_segment(id);
      if (!can_share(segment->coding, row) || first >= segment->rows ||
          (parent && segment->parent != *parent))
        return;
      auto open = open_segment(archive_, *segment, source_.shapes());
      if (writer_.has_good_dependencies(*open)) stored = std::move(open);
    });
    if (!stored) return {};
    std::vector<RowSums> sums =
        sums_of(stored->bands, row, std::min(stored->rows() - first, end_row_ - row));
    if (!equals_whole(*stored, sums, row)) keep_equal(*stored, first, sums);
    const auto count = static_cast<uint32_t>(std::ranges::min(sums, {}, &RowSums::size).size());
    Match found{.row = row, .count = count, .end = {id, first + count}, .digest = {}};
    for (const RowSums& band : sums)
      found.digest += rows_term(plan_.index, row, std::span(band).first(count));
    return found;
  }

  void store_until(uint32_t end_row, uint64_t first_lead) {
    const uint32_t first_row = path_.rows;
    while (path_.rows < end_row) {
      for (NewSegment& fresh : writer_.store(path_, end_row)) {
        // Later turns may add a piece for each row before the path is counted again.
        path_.require_room(kFullWalkRows, archive_);
        fresh.segment.parent = path_.tip();
        fresh.segment.lead = path_.rows == first_row ? first_lead : lead_of(path_.rows);
        path_.digest += fresh.digest;
        path_.extend({archive_.put_segment(fresh.segment), fresh.segment.rows}, fresh.segment.rows,
                     archive_);
      }
    }
  }

  ArchiveWriter& archive_;
  Runtime& runtime_;
  const SectionPlan& plan_;
  SectionSource& source_;
  SegmentWriter writer_;
  uint32_t end_row_;
  SectionPath& path_;
};

}  // namespace

bool may_begin_with(const Segment& segment, SectionSource& source, uint32_t row) {
  return segment.lead == 0 || (segment.lead ^ source.hash_of_keys(row)) < 2 * kLeadVariants;
}

void insert_exact(ArchiveWriter& archive, Runtime& runtime, SectionSource& source,
                  const SectionPlan& plan, uint32_t end_row, SectionPath& path) {
  Insertion(archive, runtime, source, plan, end_row, path).run();
}

}  // namespace kvtrie
