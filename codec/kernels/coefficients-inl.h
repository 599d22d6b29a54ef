// This is the source of the kernels in coefficients.h. It is included inside a namespace that has a
// FloatTile, once for each target.

constexpr float kRounder = 0x1.8p23F;  // Adding this rounds a float to an integer.

// This is one tile of both references, and their weights there.
struct ReferenceTiles {
  FloatTile a;
  FloatTile b;
  FloatTile a_weight;
  FloatTile b_weight;

  FloatTile prediction() const { return a_weight * a + b_weight * b; }
};

[[gnu::always_inline]] inline ReferenceTiles tiles_of(const RowReferences& references,
                                                      size_t tile) {
  const auto& [a, b] = references.rows;
  const size_t band = tile * kTile / kBand;
  const bool has_gain = references.gains != nullptr && (tile < a.tiles || tile < b.tiles);
  const float gain = has_gain ? static_cast<float>(references.gains[band]) * 0x1p-8F : 1;
  return {.a = tile < a.tiles ? FloatTile::load(a.values + tile * kTile) : FloatTile::all(0),
          .b = tile < b.tiles ? FloatTile::load(b.values + tile * kTile) : FloatTile::all(0),
          .a_weight = FloatTile::all(a.weight * gain),
          .b_weight = FloatTile::all(b.weight * gain)};
}

// The arguments are copied, since a store might otherwise change them.
inline void restore_row(const RowReferences& given, const int16_t* codes, float step, size_t tiles,
                        float* values) noexcept {
  const RowReferences references = given;
  for (size_t tile = 0; tile < tiles; ++tile, codes += kTile, values += kTile) {
    (tiles_of(references, tile).prediction() + FloatTile::load(codes) * FloatTile::all(step))
        .bounded(kLargestPrediction)
        .store(values);
  }
}

inline void round_row(const RowReferences& given, const float* values, size_t tiles,
                      const Rounding& rounding, int16_t* codes, float* savings) noexcept {
  const RowReferences references = given;
  const FloatTile inverse_step = FloatTile::all(rounding.inverse_step);
  const FloatTile price = FloatTile::all(rounding.code_price);
  for (size_t tile = 0; tile < tiles;) {
    FloatTile sums = FloatTile::all(0);
    for (const size_t end = std::min(tile + rounding.unit, tiles); tile < end;
         ++tile, values += kTile, codes += kTile) {
      // The bounds keep the squares finite.
      const FloatTile value = FloatTile::load(values);
      const FloatTile size = (value * inverse_step).bounded(0x1p20F);
      const FloatTile wanted =
          ((value - tiles_of(references, tile).prediction()) * inverse_step).bounded(0x1p21F);
      const FloatTile rounded = wanted.bounded(INT16_MAX) + FloatTile::all(kRounder);
      rounded.store_low_bits(codes);
      const FloatTile code = rounded - FloatTile::all(kRounder);
      sums = sums + (size * size - (wanted - code) * (wanted - code) - price.where_larger(code, 0));
    }
    *savings++ = sums.total();
  }
}

inline ReferenceProducts reference_products(const RowReferences& given, const float* values,
                                            const float* scales, size_t tiles) noexcept {
  const RowReferences references = given;
  FloatTile xa = FloatTile::all(0);
  FloatTile xb = xa;
  FloatTile aa = xa;
  FloatTile ab = xa;
  FloatTile bb = xa;
  for (size_t tile = 0; tile < tiles; ++tile, values += kTile, scales += kTile) {
    const ReferenceTiles from = tiles_of(references, tile);
    const FloatTile scale = FloatTile::load(scales);
    const FloatTile x = FloatTile::load(values) * scale;
    const FloatTile a = from.a_weight * from.a * scale;
    const FloatTile b = from.b_weight * from.b * scale;
    xa = xa + x * a;
    xb = xb + x * b;
    aa = aa + a * a;
    ab = ab + a * b;
    bb = bb + b * b;
  }
  return {.xa = xa.total(), .xb = xb.total(), .aa = aa.total(), .ab = ab.total(), .bb = bb.total()};
}

inline void add_gain_products(const RowReferences& given,
                              const std::array<float, kReferences>& least, const float* values,
                              size_t tiles, float* along, float* sizes) noexcept {
  const RowReferences references = given;
  const auto [a_least, b_least] = least;
  for (size_t tile = 0; tile < tiles; ++tile, values += kTile, along += kTile, sizes += kTile) {
    const ReferenceTiles from = tiles_of(references, tile);
    const FloatTile prediction = from.a_weight * from.a.where_larger(from.a, a_least) +
                                 from.b_weight * from.b.where_larger(from.b, b_least);
    (FloatTile::load(along) + prediction * FloatTile::load(values)).store(along);
    (FloatTile::load(sizes) + prediction * prediction).store(sizes);
  }
}

inline void to_features(const float* values, const uint32_t* slots, size_t tiles, float scale,
                        int16_t* features) noexcept {
  for (size_t tile = 0; tile < tiles; ++tile, values += kTile) {
    (FloatTile::load(values) * FloatTile::all(scale) + FloatTile::all(kRounder))
        .store_low_bits(features + slots[tile] * kTile);
  }
}

inline void subtract(float* __restrict values, const float* __restrict others,
                     size_t count) noexcept {
  for (size_t i = 0; i < count; ++i) values[i] -= others[i];
}

inline void add_squared_differences(const float* __restrict values, const float* __restrict means,
                                    size_t count, float* __restrict sums) noexcept {
  for (size_t i = 0; i < count; ++i) sums[i] += (values[i] - means[i]) * (values[i] - means[i]);
}

inline float bound_and_sum(float* values, size_t tiles, float* sums) noexcept {
  FloatTile squares = FloatTile::all(0);
  for (size_t tile = 0; tile < tiles; ++tile, values += kTile, sums += kTile) {
    const FloatTile kept = FloatTile::load(values).bounded(kLargestPrediction);
    kept.store(values);
    (FloatTile::load(sums) + kept).store(sums);
    squares = squares + kept * kept;
  }
  return squares.total();
}

inline CoefficientKernels coefficient_kernels() {
  return {.restore_row = restore_row,
          .round_row = round_row,
          .reference_products = reference_products,
          .add_gain_products = add_gain_products,
          .to_features = to_features,
          .subtract = subtract,
          .add_squared_differences = add_squared_differences,
          .bound_and_sum = bound_and_sum};
}
