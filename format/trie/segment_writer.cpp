#include "format/trie/segment_writer.h"

#include <algorithm>
#include <numeric>

#include "format/trie/model_levels.h"

namespace kvtrie {
namespace {

// New segments are coded in batches of about this many blocks.
constexpr size_t kBatchBlocks = 1024;
// Reading a near-copy decodes all of its base, which fewer rows do not repay.
constexpr uint32_t kLeastNearRows = 16;

}  // namespace

SegmentWriter::SegmentWriter(ArchiveWriter& archive, Runtime& runtime, SectionSource& source,
                             const SectionPlan& plan)
    : archive_(archive), runtime_(runtime), source_(source), plan_(plan) {}

Segment SegmentWriter::plan_alone(const SectionPath& path, uint32_t row, uint32_t rows) {
  if (!coding_) coding_ = choose_coding(archive_, plan_.options, plan_.identity, source_.section());
  Segment segment = source_.plan_segment(row, rows, 0);
  Coding& coding = segment.coding = coding_->moved_by(source_.position_of(row));
  if (plan_.model == nullptr) return segment;
  const uint32_t all_layers = plan_.model->shape().layers;
  const uint32_t layers = layers_at_level(all_layers, plan_.options.level);
  if (layers == all_layers) coding = {};
  coding.origin = {.position = row, .rotated = first_origin(plan_.identity).rotated};
  coding.run = {.layers = layers,
                .model = plan_.identity.key(),
                .earlier = path.digest,
                .tokens = {&plan_.tokens[row], &plan_.tokens[row] + rows}};
  segment.bands = plan_bands(source_.shapes(), rows, 2 * size_t{layers});
  return segment;
}

bool SegmentWriter::has_good_dependencies(const OpenSegment& segment) {
  return !segment.is_chain() || good_blocks_.have(blocks_beneath(archive_, segment));
}

// Equal tokens do not prove near rows: the model may be unrecorded, and another. In one plane, a
// near-copy has a third or more of its bytes in common with its base, and other rows a tenth.
bool SegmentWriter::can_use_base(const OpenSegment& segment, uint32_t row) {
  if (!has_good_dependencies(segment)) return false;
  bool near = false;
  runtime_.workers.run(1, [&](size_t, Workspace& space) {
    const auto plane = static_cast<uint32_t>(segment.base->bands.front().shape.planes.size() - 1);
    const BandShape band{
        .shape = {.planes = source_.shapes().subspan(plane, 1), .rows = segment.rows()},
        .first_plane = plane};
    const ByteView ours = source_.gather(band.shape, plane, row, space);
    const ByteView theirs = SegmentDecoder(archive_, *segment.base, space.for_base())
                                .rows_for(band, segment.coding.base.rows - 1);
    near = 4 * std::inner_product(ours.begin(), ours.end(), theirs.begin(), size_t{0}, std::plus(),
                                  std::equal_to()) >
           ours.size();
  });
  return near;
}

NewSegment SegmentWriter::plan(const SectionPath& path, uint32_t row, uint32_t end_row) {
  uint32_t rows = std::min(source_.rows_to_grid(row), end_row - row);
  if (!near_pieces_) {
    near_pieces_ = plan_.near_pieces ? plan_.near_pieces(source_.position_of(row) + kLeastNearRows)
                                     : std::vector<Piece>();
  }
  const auto piece = std::ranges::upper_bound(*near_pieces_, row, {},
                                              [](const Piece& p) { return p.row + p.count; });
  if (piece != near_pieces_->end() && piece->row <= row) {
    Segment near = source_.plan_segment(row, std::min(rows, piece->row + piece->count - row), 0);
    // A near-copy of a near-copy leans on the first copy, so no chain of bases ever forms.
    const Coding& theirs = piece->segment->coding;
    near.coding.base = theirs.has_base() ? theirs.base : TriePlace{.segment = piece->id, .rows = 1};
    near.coding.base.rows += piece->first + row - piece->row;
    // A short piece before long ones must not keep them from being used.
    const bool leads_on = piece + 1 != near_pieces_->end();
    bool usable = false;
    survives_damage([&] {
      usable = (near.rows >= kLeastNearRows || leads_on) &&
               can_use_base(*open_segment(archive_, near, source_.shapes()), row);
    });
    if (usable) return {.segment = std::move(near), .row = row};
  }
  return {.segment = plan_alone(path, row, rows), .row = row};
}

void SegmentWriter::store_run(const OpenSegment& segment, BandRun run, uint32_t row,
                              Workspace& space,
                              const std::function<void(size_t, Digest, const RowSums&)>& on_block) {
  SegmentEncoder encoder(archive_, segment, plan_.options.effort(), space, plan_.model);
  for (size_t b = run.first; b < run.end; ++b) {
    const BandShape& band = segment.bands[b];
    const ByteView content = source_.gather(band.shape, band.first_plane, row, space);
    const RowSums sums = row_sums_of(band.shape, band.first_plane, content);
    on_block(b, encoder.store(b, content, sums), sums);
  }
}

std::vector<NewSegment> SegmentWriter::store(const SectionPath& path, uint32_t end_row) {
  std::vector<NewSegment> segments;
  std::vector<Job> jobs;
  // A modelled segment needs the path before it, and the model has the threads.
  const size_t most_jobs = plan_.model != nullptr ? 1 : kBatchBlocks;
  for (uint32_t row = path.rows; row < end_row && jobs.size() < most_jobs;
       row += segments.back().segment.rows) {
    const auto open = open_segment(
        archive_, segments.emplace_back(plan(path, row, end_row)).segment, source_.shapes());
    for (const BandRun run : open->runs())
      jobs.push_back({.open = open, .run = run, .segment = segments.size() - 1});
  }
  std::mutex mutex;
  runtime_.workers.run(jobs.size(), [&](size_t j, Workspace& space) {
    const Job& job = jobs[j];
    NewSegment& fresh = segments[job.segment];
    store_run(*job.open, job.run, fresh.row, space,
              [&](size_t band, Digest id, const RowSums& sums) {
                fresh.segment.bands[band].block = id;
                const Digest term = rows_term(plan_.index, fresh.row, sums);
                runtime_.progress.advance(job.open->bands[band].shape.size_bytes());
                const std::scoped_lock lock(mutex);
                fresh.digest += term;
              });
  });
  return segments;
}

void SegmentWriter::heal(const OpenSegment& segment, uint32_t row) {
  const std::vector<BandRun> runs = segment.runs();
  runtime_.workers.run(runs.size(), [&](size_t r, Workspace& space) {
    store_run(segment, runs[r], row, space, [](size_t, Digest, const RowSums&) {});
  });
}

}  // namespace kvtrie
