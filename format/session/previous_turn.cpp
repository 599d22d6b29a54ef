#include "format/session/previous_turn.h"

#include <algorithm>

#include "format/records/skeleton.h"
#include "format/trie/prefix_trie.h"

namespace kvtrie {
namespace {

// The previous turn's rows that the new file lacks must be decoded for the proof. Decoding is
// several times slower than hashing, so past this part of the file's size the full walk is quicker.
constexpr uint64_t kMostDecodedPart = 8;

// Following an edge costs about as much as hashing this many bytes of the input. Where pieces are
// larger, the full walk costs in step with the input and not with the turns, and so it is taken.
constexpr uint64_t kLargestSkippedPieceBytes = 16 << 10;

// The rows from `begin` up to `end` of a stored section should be those from `our_row` on of the
// new file's section `ours`.
struct Overlap {
  size_t ours = 0;
  uint32_t our_row = 0;
  uint32_t begin = 0;
  uint32_t end = 0;
  SectionPath path;  // This covers the first of those rows, if they can be taken over.
};

class Takeover {
 public:
  Takeover(Archive& archive, Runtime& runtime, SessionReader& reader, const NewTurn& turn,
           const Neighbour& previous)
      : archive_(archive),
        runtime_(runtime),
        reader_(reader),
        turn_(turn),
        previous_(previous),
        stored_(previous.session),
        list_(bytes_of(turn.tokens)),
        list_section_(token_section(0, static_cast<uint32_t>(turn.tokens.size()))) {}

  // Returns whether the proof is worth trying. It hashes nothing, and throws if it meets damage.
  bool plan() {
    if (stored_.info.codec != Codec::kExact || previous_.common >= turn_.tokens.size())
      return false;
    const std::vector<Section>& sections = stored_.layout.sections;
    uint64_t decoded_bytes = 0;
    for (size_t s = 0; s < sections.size(); ++s) {
      const Overlap& overlap = overlaps_.emplace_back(overlap_of(s));
      decoded_bytes += (sections[s].rows - (overlap.end - overlap.begin)) * sections[s].row_bytes();
    }
    if (decoded_bytes > turn_.layout.size_bytes / kMostDecodedPart) return false;
    // The first section after the token list decides, as it has nearly all the bytes.
    const size_t main = std::min<size_t>(1, sections.size() - 1);
    if (!plan_path(main)) return false;
    for (size_t s = 0; s < sections.size(); ++s) {
      if (s != main) plan_path(s);
    }
    return true;
  }

  // Fills in the paths if the stored turn's digest proves them.
  void prove(std::vector<SectionPath>& paths) {
    NullSink nowhere;
    Digest digest = unpack_skeleton(stored_.skeleton, stored_.layout,
                                    previous_.all_tokens(turn_.tokens), nowhere);
    digest += chunk_terms(stored_);
    for (size_t s = 0; s < overlaps_.size(); ++s) {
      Overlap& overlap = overlaps_[s];
      const uint32_t middle = overlap.begin + overlap.path.rows;
      digest += reader_.rows_digest(stored_, s, 0, overlap.begin);
      digest += overlap.path.digest = hash_rows(s, overlap.begin, middle);
      digest += hash_rows(s, middle, overlap.end);
      digest += reader_.rows_digest(stored_, s, overlap.end, stored_.layout.sections[s].rows);
    }
    if (digest != stored_.info.digest) return;
    for (Overlap& overlap : overlaps_) {
      if (overlap.path.rows == 0) continue;
      runtime_.progress.advance(overlap.path.rows * our_section(overlap.ours).row_bytes());
      paths[overlap.ours] = std::move(overlap.path);
    }
  }

 private:
  const Section& our_section(size_t index) const {
    return index == 0 ? list_section_ : turn_.layout.sections[index];
  }
  SectionSource source_of(size_t index) const {
    return {index == 0 ? list_ : turn_.file, our_section(index)};
  }

  // A window's rows may have moved to a checkpoint, so any sliding section can stand for another.
  Overlap overlap_of(size_t index) const {
    const Section& theirs = stored_.layout.sections[index];
    const std::vector<PlaneShape> shapes = theirs.plane_shapes();
    Overlap best;
    for (size_t s = 0; s < turn_.layout.sections.size(); ++s) {
      const Section& ours = our_section(s);
      if ((s != index && !(ours.sliding && theirs.sliding)) || ours.plane_shapes() != shapes)
        continue;
      const uint32_t begin = std::max(ours.first_position, theirs.first_position);
      const uint32_t end = std::min(
          {ours.first_position + ours.rows, theirs.first_position + theirs.rows, previous_.common});
      if (begin >= end || end - begin + (s == index ? 1 : 0) <= best.end - best.begin) continue;
      best = {.ours = s,
              .our_row = begin - ours.first_position,
              .begin = begin - theirs.first_position,
              .end = end - theirs.first_position};
    }
    return best;
  }

  // The path stops before the last shared piece, so that the walk goes on from an edge of the trie.
  bool plan_path(size_t index) {
    Overlap& overlap = overlaps_[index];
    const std::vector<Span>& spans = stored_.spans[index];
    if (overlap.ours != index || overlap.our_row != 0 || overlap.begin != 0 || overlap.end == 0 ||
        spans.size() != 1)
      return false;
    std::vector<Piece> last;
    walk_up(archive_, spans.front(), spans.front().rows, [&](const Piece& piece) {
      if (piece.row < overlap.end) last.push_back(piece);
      return last.size() < kCheckedPieces;
    });
    SectionSource source = source_of(index);
    const Piece& piece = last.front();
    const uint64_t checked_rows = piece.row + piece.count - last.back().row;
    if (index != 0 &&
        checked_rows * source.section().row_bytes() > last.size() * kLargestSkippedPieceBytes)
      return false;
    // A lead tells at once of rows that were computed again, and came out a little different.
    if (last.back().row == 0 ||
        piece.row / kFullWalkRows != source.section().rows / kFullWalkRows ||
        !may_begin_with(*piece.segment, source, piece.row))
      return false;
    std::vector<Digest> blocks;
    for (const Piece& checked : last) {
      const auto open = open_segment(archive_, *checked.segment, source.shapes());
      std::ranges::copy(blocks_beneath(archive_, *open), std::back_inserter(blocks));
      for (const BandShape& band : open->bands) blocks.push_back(band.block);
    }
    std::ranges::sort(blocks);
    blocks.erase(std::ranges::unique(blocks).begin(), blocks.end());
    if (!GoodBlocks(archive_, runtime_).have(std::move(blocks)))
      fail(ErrorKind::kCorrupt, "the previous turn is damaged");
    overlap.path = {.spans = {{.end = piece.segment->parent, .rows = piece.row}},
                    .rows = piece.row,
                    .shared_rows = piece.row};
    return true;
  }

  // Returns the terms that the new file's rows give, as the stored section's from `begin` to `end`.
  Digest hash_rows(size_t index, uint32_t begin, uint32_t end) {
    if (begin == end) return {};
    const Overlap& overlap = overlaps_[index];
    const SectionSource source = source_of(overlap.ours);
    const uint32_t grid = segment_grid(source.shapes());
    const std::vector<BandShape> bands =
        band_shapes({.rows = grid, .bands = plan_bands(source.shapes(), grid)}, source.shapes());
    std::vector<Digest> terms(bands.size() * ((end - begin + grid - 1) / grid));
    runtime_.workers.run(terms.size(), [&](size_t t, Workspace& space) {
      const BandShape& band = bands[t % bands.size()];
      const uint32_t row = begin + static_cast<uint32_t>(t / bands.size()) * grid;
      const BlockShape shape{.planes = band.shape.planes, .rows = std::min(grid, end - row)};
      const ByteView content =
          source.gather(shape, band.first_plane, overlap.our_row + row - overlap.begin, space);
      terms[t] = rows_term(index, row, row_sums_of(shape, band.first_plane, content));
      runtime_.progress.check_cancelled();
    });
    Digest digest;
    for (const Digest term : terms) digest += term;
    return digest;
  }

  Archive& archive_;
  Runtime& runtime_;
  SessionReader& reader_;
  const NewTurn& turn_;
  const Neighbour& previous_;
  const Session& stored_;
  MemorySource list_;
  Section list_section_;
  std::vector<Overlap> overlaps_;  // There is one for each stored section.
};

}  // namespace

std::vector<SectionPath> take_over_paths(Archive& archive, Runtime& runtime, SessionReader& reader,
                                         const NewTurn& turn,
                                         std::span<const Neighbour> neighbours) {
  std::vector<SectionPath> paths(turn.layout.sections.size());
  if (archive.health().index_rebuilt) return paths;
  survives_damage([&] {
    for (const Neighbour& neighbour : neighbours) {
      // A proof hashes the whole file, so only one is tried.
      if (Takeover takeover(archive, runtime, reader, turn, neighbour); takeover.plan())
        return takeover.prove(paths);
    }
  });
  return paths;
}

}  // namespace kvtrie
