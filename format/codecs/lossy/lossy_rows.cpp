#include "format/codecs/lossy/lossy_rows.h"

#include <algorithm>

namespace kvtrie {
namespace {

// Fewer ordinary rows between two exact ones do not repay two more segments.
constexpr uint32_t kLeastLossyRun = 4;

}  // namespace

LossyRows::LossyRows(const SectionSource& source, const Basis& basis, Runtime& runtime)
    : source_(source),
      grid_(lossy_grid(source.shapes())),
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
  return digest_of(bytes_of(sums().subspan(row, count)), source_.position_of(row));
}

uint64_t LossyRows::key_of(uint32_t row, Digest sum) const {
  return checksum_of(bytes_of(std::array{sum.low, sum.high}), ~uint64_t{source_.position_of(row)}) |
         1;
}

}  // namespace kvtrie
