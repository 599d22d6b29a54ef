#include <algorithm>

#include "codec/kernels/matrix.h"

namespace kvtrie {
namespace {

// Returns one row's sum for one output.
template <class Feature, class Weight>
uint32_t sum_of(const Product<Feature, Weight>& product, size_t row, size_t output, int32_t bias) {
  const Feature* const features = product.rows[row] + product.first_tile * kTile;
  const Weight* const weights = product.weights[output / kTile];
  uint32_t sum = 0;
  for (size_t input = 0; input < product.tiles * kTile; ++input) {
    const int32_t weight = weights[weight_index<4 / sizeof(Weight)>(input, output % kTile)] - bias;
    sum += static_cast<uint32_t>(features[input] * weight);
  }
  return sum;
}

template <class Feature, class Weight>
void add_product(const Product<Feature, Weight>& product, int32_t* sums) noexcept {
  for (size_t row = 0; row < kGangRows; ++row, sums += kRowSums) {
    for (size_t output = 0; output < product.outputs * kTile; ++output) {
      sums[output] = static_cast<int32_t>(static_cast<uint32_t>(sums[output]) +
                                          sum_of(product, row, output, 0));
    }
  }
}

void multiply_bytes(const ByteProduct& product, const int32_t* /*row_totals*/,
                    const int32_t* multipliers, int32_t* sums) noexcept {
  for (size_t row = 0; row < kGangRows; ++row, sums += kRowSums) {
    for (size_t output = 0; output < product.outputs * kTile; ++output) {
      sums[output] = static_cast<int32_t>(sum_of(product, row, output, kWeightBias) *
                                          static_cast<uint32_t>(multipliers[output]));
    }
  }
}

size_t narrow_features(const int16_t* features, size_t rows, uint8_t bias, uint8_t* bytes,
                       size_t stride, Excess* excesses) noexcept {
  size_t count = 0;
  for (size_t row = 0; row < rows; ++row, bytes += stride) {
    for (uint16_t input = 0; input < kTile; ++input, ++features) {
      const int32_t kept = std::clamp<int32_t>(*features, INT8_MIN, INT8_MAX);
      bytes[input] = static_cast<uint8_t>(kept + bias);
      if (kept != *features)
        excesses[count++] = {static_cast<uint16_t>(row), input, *features - kept};
    }
  }
  return count;
}

void add_excesses(const Excess* excesses, size_t count, const int8_t* weights,
                  int32_t* sums) noexcept {
  for (const Excess* excess = excesses; excess != excesses + count; ++excess) {
    int32_t* const row = sums + excess->row * kRowSums;
    for (size_t output = 0; output < kTile; ++output) {
      const int32_t product = excess->value * weights[weight_index<4>(excess->input, output)];
      row[output] =
          static_cast<int32_t>(static_cast<uint32_t>(row[output]) + static_cast<uint32_t>(product));
    }
  }
}

void multiply_head(const HeadProduct& product) noexcept {
  for (size_t row = 0; row < product.count; ++row) {
    for (size_t output = 0; output < product.head; ++output) {
      float sum = 0;
      for (size_t input = 0; input <= output; ++input)
        sum += product.rows[row * product.stride + input] *
               product.matrix[input * product.head + output];
      product.products[row * product.product_stride + output] = sum;
    }
  }
}

}  // namespace

MatrixKernels scalar_matrix_kernels() {
  return {.add_words = add_product<int16_t, int16_t>,
          .multiply_bytes = multiply_bytes,
          .multiply_head = multiply_head,
          .prefers_bytes = false,
          .feature_bias = 128,
          .narrow_features = narrow_features,
          .add_full_bytes = add_product<uint8_t, int8_t>,
          .add_excesses = add_excesses};
}

}  // namespace kvtrie
