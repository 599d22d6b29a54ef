#include "format/session/block_scan.h"

#include <algorithm>

#include "format/trie/profile_store.h"
#include "format/trie/section_path.h"

namespace kvtrie {
namespace {

// Each near-copy that is decoded beside its base buffers a block of usually 2 MiB, so a thread
// holds 64 MiB. A base that has more near-copies is read once more for each further 32.
constexpr size_t kNearCopiesAtOnce = 32;

BandRun all_bands(const OpenSegment& segment) { return {.first = 0, .end = segment.bands.size()}; }

// Blocks with equal keys decode alike. A key covers their shape and place as well as their ids,
// since a malformed archive could vary those.
Digest key_of(const OpenSegment& segment, BandRun run) {
  Digest key{.low = segment.coding.lossy ? 1U : 0U};
  for (size_t b = run.first; b < run.end; ++b) {
    const BandShape& band = segment.bands[b];
    key = block_id_of(band.shape,
                      {key, band.block, {.low = band.first_plane, .high = band.shape.rows}},
                      band.chain);
  }
  return key;
}

uint64_t content_bytes(const OpenSegment& segment, BandRun run) {
  uint64_t size_bytes = 0;
  for (size_t b = run.first; b < run.end; ++b) size_bytes += segment.bands[b].shape.size_bytes();
  return size_bytes;
}

void add_sums(const RowSums& sums, RowSums& total) {
  total.resize(sums.size());
  for (size_t row = 0; row < sums.size(); ++row) total[row] += sums[row];
}

}  // namespace

void BlockScan::add_segment(uint32_t number, const Segment& segment,
                            const std::vector<PlaneShape>& shapes) {
  std::string cause =
      damage_in([&] { segments_.emplace_back(number, open_segment(archive_, segment, shapes)); });
  if (!cause.empty()) damage_[number] = std::move(cause);
}

BlockScan::ChunkKey BlockScan::chunk_key(ElementType type, const Chunk& chunk) {
  return {chunk.block, chunk.link(), type, chunk.size_bytes};
}

void BlockScan::add_chunk(ElementType type, const Chunk& chunk) {
  chunks_.try_emplace(chunk_key(type, chunk), ScannedChunk{.chunk = chunk});
}

const std::string* BlockScan::damage_of(uint32_t segment) const {
  const auto found = damage_.find(segment);
  return found != damage_.end() ? &found->second : nullptr;
}

const std::string* BlockScan::damage_of(ElementType type, const Chunk& chunk) const {
  const std::string& cause = chunks_.at(chunk_key(type, chunk)).cause;
  return cause.empty() ? nullptr : &cause;
}

void BlockScan::note_damage(const Job& job, const std::string& cause) {
  if (cause.empty()) return;
  const std::scoped_lock lock(mutex_);
  for (const uint32_t segment : job.segments) damage_.try_emplace(segment, cause);
  for (const Job* const dependant : job.dependants) {
    for (const uint32_t segment : dependant->segments) damage_.try_emplace(segment, cause);
  }
}

void BlockScan::check_checksums(uint64_t progress_bytes) {
  std::unordered_map<Digest, size_t, DigestHash> numbers;
  std::vector<Digest> blocks;
  const auto number_of = [&](Digest block) {
    const auto [place, is_new] = numbers.try_emplace(block, blocks.size());
    if (is_new) blocks.push_back(block);
    return place->second;
  };
  const auto blocks_of = [&](const OpenSegment& open) {
    std::vector<Digest> needed = blocks_beneath(archive_, open);
    for (const BandShape& band : open.bands) needed.push_back(band.block);
    return needed;
  };
  for (const auto& segment : segments_) {
    std::string cause =
        damage_in([&] { std::ranges::for_each(blocks_of(*segment.second), number_of); });
    if (!cause.empty()) damage_[segment.first] = std::move(cause);
  }
  for (const auto& [key, scanned] : chunks_)
    std::ranges::for_each(scanned.chunk.blocks(), number_of);
  std::vector<std::string> causes(blocks.size());
  runtime_.workers.run(blocks.size(), [&](size_t b, Workspace& space) {
    causes[b] = damage_in([&] { archive_.read_block(blocks[b], space.coded); });
    runtime_.progress.advance(progress_bytes / blocks.size());
  });
  if (std::ranges::all_of(causes, &std::string::empty)) return;
  for (auto& [key, scanned] : chunks_) {
    for (const Digest block : scanned.chunk.blocks()) {
      if (scanned.cause.empty()) scanned.cause = causes[numbers.at(block)];
    }
  }
  for (const auto& [number, open] : segments_) {
    if (damage_.contains(number)) continue;
    for (const Digest block : blocks_of(*open)) {
      if (const std::string& cause = causes[numbers.at(block)]; !cause.empty())
        damage_.try_emplace(number, cause);
    }
  }
}

BlockScan::Job& BlockScan::job_for(const std::shared_ptr<const OpenSegment>& open, BandRun run) {
  return jobs_.try_emplace(key_of(*open, run), Job{.open = open, .run = run}).first->second;
}

// Returns the jobs that have no base. Those of one predictor come together, so that it is loaded
// once, and otherwise they follow the trie, as the blocks in the file mostly do.
std::vector<const BlockScan::Job*> BlockScan::plan_jobs() {
  std::vector<const Job*> order;
  for (const auto& [number, open] : segments_) {
    if (!open->base) continue;
    Job& job = job_for(open, all_bands(*open));
    job.segments.push_back(number);
    if (job.segments.size() > 1) continue;
    Job& base = job_for(open->base, all_bands(*open->base));
    if (base.dependants.empty()) order.push_back(&base);
    base.dependants.push_back(&job);
  }
  for (const auto& [number, open] : segments_) {
    if (open->base) continue;
    const bool is_base = jobs_.contains(key_of(*open, all_bands(*open)));
    for (const BandRun run : is_base ? std::vector{all_bands(*open)} : open->runs()) {
      Job& job = job_for(open, run);
      if (job.segments.empty() && job.dependants.empty()) order.push_back(&job);
      job.segments.push_back(number);
    }
  }
  std::ranges::stable_sort(order, {}, [](const Job* job) {
    return std::pair(job->open->coding.profile, job->open->coding.predictor);
  });
  return order;
}

// A decoder never goes back, so the base is taken plane by plane, and each near-copy collects the
// rows that its next block needs.
void BlockScan::decode_near_copies(const Job& base, std::span<const Job* const> copies,
                                   bool reports_base, Workspace& space, const OnSums& on_sums) {
  struct Progress {
    size_t band = 0;
    Bytes base_rows;
    RowSums sums;
  };
  std::vector<Progress> all(copies.size());
  const auto take_plane = [&](const Job& copy, Progress& at, size_t plane, ByteView rows) {
    const BandShape& band = copy.open->bands[at.band];
    const size_t inside = plane - band.first_plane;
    const size_t first_row = copy.open->coding.base.rows - 1;
    ByteWriter(at.base_rows)
        .bytes(rows.subspan(first_row * band.shape.planes[inside].row_bytes,
                            band.shape.plane_bytes(inside)));
    if (inside + 1 != band.shape.planes.size()) return;
    note_damage(copy, damage_in([&] {
                  add_sums(
                      load_block(archive_, band, space.for_base(), {.base = at.base_rows}).sums,
                      at.sums);
                }));
    at.base_rows.clear();
    ++at.band;
  };
  SegmentDecoder decoder(archive_, *base.open, space);
  RowSums sums;
  for (size_t b = base.run.first; b < base.run.end; ++b) {
    add_sums(decoder.band(b).sums, sums);
    const BandShape& band = base.open->bands[b];
    for (size_t p = band.first_plane; p < band.first_plane + band.shape.planes.size(); ++p) {
      for (size_t c = 0; c < copies.size(); ++c)
        take_plane(*copies[c], all[c], p, decoder.plane(p));
    }
    runtime_.progress.check_cancelled();
  }
  for (const uint32_t segment : base.segments) {
    if (reports_base) on_sums(segment, sums);
  }
  for (size_t c = 0; c < copies.size(); ++c) {
    for (const uint32_t segment : copies[c]->segments) {
      if (!all[c].sums.empty()) on_sums(segment, all[c].sums);
    }
  }
}

void BlockScan::decode(const Job& job, Workspace& space, const OnSums& on_sums) {
  if (!job.open->coding.lossy) {
    std::span<const Job* const> rest = job.dependants;
    for (bool is_first = true; is_first || !rest.empty(); is_first = false) {
      const size_t count = std::min(rest.size(), kNearCopiesAtOnce);
      decode_near_copies(job, rest.first(count), is_first, space, on_sums);
      rest = rest.subspan(count);
    }
    return;
  }
  // A lossy segment is one block, which stays decoded for all its refinements. The digest counts
  // lossy rows by their places, so their sums are not needed.
  SegmentDecoder decoder(archive_, *job.open, space);
  decoder.band(0);
  for (const Job* const refinement : job.dependants) {
    note_damage(*refinement, damage_in([&] {
      SegmentDecoder(archive_, *refinement->open, space.for_base(), &decoder).band(0);
    }));
  }
}

void BlockScan::run(uint64_t progress_bytes, const OnSums& on_sums) {
  if (depth_ == VerifyDepth::kChecksums) return check_checksums(progress_bytes);
  const std::vector<const Job*> jobs = plan_jobs();
  std::vector<std::pair<const ChunkKey, ScannedChunk>*> chunks;
  uint64_t all_bytes = 1;
  for (const Job* const job : jobs) all_bytes += content_bytes(*job->open, job->run);
  for (auto& chunk : chunks_) {
    chunks.push_back(&chunk);
    all_bytes += chunk.second.chunk.size_bytes;
  }
  const double scale = static_cast<double>(progress_bytes) / static_cast<double>(all_bytes);
  const auto advance = [&](uint64_t size_bytes) {
    runtime_.progress.advance(static_cast<uint64_t>(scale * static_cast<double>(size_bytes)));
  };

  for (std::span<const Job* const> rest = jobs; !rest.empty();) {
    const OpenSegment& first = *rest.front()->open;
    const Coding& coding = first.coding;
    const std::span<const Job* const> group(
        rest.begin(), std::ranges::find_if(rest, [&](const Job* job) {
          return job->open->coding.profile != coding.profile ||
                 job->open->coding.predictor != coding.predictor;
        }));
    rest = rest.subspan(group.size());
    // All threads load the predictor together, as each would otherwise wait for one. If that fails,
    // each job finds out for itself whether it is concerned.
    survives_damage([&] {
      if (coding.lossy) load_basis(archive_, coding, first.bands[0].shape.planes, &runtime_.pool);
      if (!coding.lossy && coding.profile) load_predictor(archive_, coding, &runtime_.pool);
    });
    runtime_.workers.run(group.size(), [&](size_t j, Workspace& space) {
      note_damage(*group[j], damage_in([&] { decode(*group[j], space, on_sums); }));
      advance(content_bytes(*group[j]->open, group[j]->run));
    });
  }
  runtime_.workers.run(chunks.size(), [&](size_t c, Workspace& space) {
    const ElementType type = std::get<ElementType>(chunks[c]->first);
    ScannedChunk& scanned = chunks[c]->second;
    scanned.cause = damage_in([&] { load_chunk(archive_, type, scanned.chunk, space); });
    advance(scanned.chunk.size_bytes);
  });
}

}  // namespace kvtrie
