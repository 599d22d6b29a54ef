#pragma once

#include "codec/kernels/targets.h"
#include "codec/lossy/basis.h"

namespace kvtrie {

struct QuantisedRow {
  int8_t level = 0;    // of its step
  uint32_t tiles = 0;  // that have codes; all later coefficients are 0
  // The references' weights are in sixteenths. A reference of weight 0 has no distance.
  std::array<int8_t, kReferences> weights{};
  std::array<uint16_t, kReferences> distances{};

  size_t width() const { return tiles * kTile; }
  bool operator==(const QuantisedRow&) const = default;
};

// This is all that a lossy block holds (spec, "Lossy blocks"). Its first row is the mean of the
// others, and is added to each.
struct QuantisedRows {
  bool is_quick = false;
  std::vector<QuantisedRow> rows;
  std::vector<uint8_t> gains;    // of the references, in sixteenths, for the first bands
  AlignedVector<int16_t> codes;  // row after row

  // Drops all but the mean and the first `count` rows.
  void keep_first(size_t count);
  bool operator==(const QuantisedRows&) const = default;
};

// A row's length is stored in units of this many tiles.
inline uint32_t tile_unit(const Basis& basis) {
  return static_cast<uint32_t>((basis.tiles() + 254) / 255);
}

// This holds the dequantised coefficients of a block's rows, which are added in order.
class Coefficients {
 public:
  explicit Coefficients(const Kernels& kernels) : kernels_(kernels) {}

  // Drops all rows, and makes room for `most_values` coefficients.
  void clear(size_t most_values);
  // Returns the references of the row that comes next.
  RowReferences references(const QuantisedRow& next, std::span<const uint8_t> gains) const;
  void add(const QuantisedRow& next, std::span<const uint8_t> gains, const int16_t* codes);

  size_t rows() const { return starts_.size() - 1; }
  std::span<const float> row(size_t index) const {
    return values_.subspan(starts_[index], starts_[index + 1] - starts_[index]);
  }

 private:
  const Kernels& kernels_;
  Scratch<float> store_;
  std::span<float> values_;
  std::vector<size_t> starts_{0};
};

}  // namespace kvtrie
