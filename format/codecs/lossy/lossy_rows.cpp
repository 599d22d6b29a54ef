#include "format/codecs/lossy/lossy_rows.h"

#include <algorithm>

#include "format/trie/section_path.h"

namespace kvtrie {
namespace {

// Fewer ordinary rows between two exact ones do not repay two more segments.
constexpr uint32_t kLeastLossyRun = 4;

Digest hash_at(uint32_t position, std::span<const Digest> sums) {
  return digest_of(bytes_of(sums), position);
}

uint64_t key_at(uint32_t position, Digest sum) {
  return checksum_of(bytes_of(std::array{sum.low, sum.high}), ~uint64_t{position}) | 1;
}

}  // namespace

LossyRows::LossyRows(const SectionSource& source, const Basis& basis, Runtime& runtime)
    : source_(source),
      grid_(lossy_grid(source.shapes(), basis.layout)),
      sums_(source.section().rows),
      exact_(sums_.size()) {
  const uint32_t rows = source.section().rows;
  std::mutex mutex;
  runtime.workers.run((rows + grid_ - 1) / grid_, [&](size_t block, Workspace& space) {
    const auto first = static_cast<uint32_t>(block * grid_);
    const BlockShape shape{.planes = source.shapes(), .rows = std::min(grid_, rows - first)};
    const ByteView content = source.gather(shape, 0, first, space);
    std::ranges::copy(row_sums_of(shape, 0, content), sums_.begin() + first);
    const std::vector<bool> ordinary = ordinary_rows(shape, content, basis);
    runtime.progress.check_cancelled();
    const std::scoped_lock lock(mutex);
    for (uint32_t r = 0; r < shape.rows; ++r)
      exact_[first + r] = !ordinary[r] || source.position_of(first + r) < kSinkRows;
  });
  for (uint32_t row = 0, end = 0; row < rows; row = end) {
    end = end_of_run(row);
    if (row != 0 && end != rows && end - row < kLeastLossyRun)
      std::fill(exact_.begin() + row, exact_.begin() + end, true);
  }
}

uint32_t LossyRows::end_of_run(uint32_t row) const {
  return static_cast<uint32_t>(std::find(exact_.begin() + row, exact_.end(), !exact_[row]) -
                               exact_.begin());
}

Digest LossyRows::source_hash(uint32_t row, uint32_t count) const {
  return hash_at(source_.position_of(row), sums().subspan(row, count));
}

uint64_t LossyRows::key_of(uint32_t row, Digest sum) const {
  return key_at(source_.position_of(row), sum);
}

bool goes_on_with_decoded_rows(Archive& archive, Runtime& runtime, const SectionSource& source,
                               TriePlace place, uint32_t row) {
  const uint32_t rows = source.section().rows;
  if (row == rows || place.rows == 0 || !std::ranges::all_of(source.shapes(), takes_floats))
    return false;
  const auto sums_of = [&](uint32_t count) {
    RowSums sums(count);
    runtime.workers.run(1, [&](size_t, Workspace& space) {
      for (uint32_t p = 0; p < source.shapes().size(); ++p) {
        const BlockShape shape{.planes = source.shapes().subspan(p, 1), .rows = count};
        add_digests(source.gather(shape, p, row, space), p, sums);
      }
    });
    return sums;
  };
  const uint32_t position = source.position_of(row);
  const std::optional<TriePlace> child =
      find_place(archive, IndexTable::kEdges, edge_key(place, key_at(position, sums_of(1)[0])));
  bool is_decoded = false;
  survives_damage([&] {
    if (!child) return;
    std::shared_ptr<const Segment> segment = archive.read_segment(child->segment);
    if (segment->coding.refines()) segment = archive.read_segment(segment->coding.base.segment);
    // With fine steps a row may decode to its original, which the hash of the source tells.
    const LossySource& made_from = segment->source;
    const uint32_t count = std::min(kSourceStride - position % kSourceStride, made_from.rows);
    is_decoded = segment->coding.lossy &&
                 (segment->coding.origin.position != position || count == 0 || count > rows - row ||
                  hash_at(position, sums_of(count)) != made_from.hashes.front());
  });
  return is_decoded;
}

}  // namespace kvtrie
