#include "codec/lossy/quantised_rows.h"

#include <algorithm>

namespace kvtrie {

void QuantisedRows::keep_first(size_t count) {
  rows.resize(count + 1);
  size_t kept = 0;
  for (const QuantisedRow& row : rows) kept += row.width();
  codes.resize(kept);
}

void Coefficients::clear(size_t most_values) {
  values_ = store_.take(most_values);
  starts_.assign(1, 0);
}

RowReferences Coefficients::references(const QuantisedRow& next,
                                       std::span<const uint8_t> gains) const {
  RowReferences result{.rows = {}, .gains = gains.data()};
  for (size_t k = 0; k < kReferences; ++k) {
    if (next.weights[k] == 0) continue;
    const std::span<const float> reference = row(rows() - next.distances[k]);
    result.rows[k] = {.values = reference.data(),
                      .tiles = std::min(reference.size(), gains.size() * kBand) / kTile,
                      .weight = static_cast<float>(next.weights[k])};
  }
  return result;
}

void Coefficients::add(const QuantisedRow& next, std::span<const uint8_t> gains,
                       const int16_t* codes) {
  kernels_.coefficients.restore_row(references(next, gains), codes, size_of_level(next.level),
                                    next.tiles, values_.data() + starts_.back());
  starts_.push_back(starts_.back() + next.width());
}

}  // namespace kvtrie
