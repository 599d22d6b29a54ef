#include "codec/train/strongest_components.h"

#include <random>

namespace kvtrie {
namespace {

constexpr size_t kIterations = 3;
// From this share of the components on, finding them all is as fast.
constexpr double kMostIteratedShare = 0.6;

}  // namespace

std::vector<float> keep_strongest(std::vector<float>& matrix, size_t size, size_t count,
                                  const LinearAlgebra& algebra) {
  if (static_cast<double>(count) > kMostIteratedShare * static_cast<double>(size)) {
    std::vector<float> variances = algebra.diagonalise(matrix, size);
    variances.resize(count);
    matrix.resize(count * size);
    matrix.shrink_to_fit();
    return variances;
  }
  std::mt19937 random(static_cast<uint32_t>(size));
  std::vector<float> span(count * size);
  for (float& value : span) value = static_cast<float>(static_cast<int32_t>(random())) * 0x1p-31F;
  std::vector<float> products(span.size());
  for (size_t iteration = 0;; ++iteration) {
    algebra.multiply({.rows = count, .depth = size, .columns = size},
                     {.first = span.data(), .stride = size},
                     {.first = matrix.data(), .stride = size},
                     {.first = products.data(), .stride = size}, false);
    if (iteration == kIterations) break;
    algebra.orthonormalise(products, size);
    span.swap(products);
  }
  std::vector<float> within(count * count);
  algebra.multiply({.rows = count, .depth = size, .columns = count},
                   {.first = products.data(), .stride = size},
                   {.first = span.data(), .stride = size, .transposed = true},
                   {.first = within.data(), .stride = count}, false);
  std::vector<float> variances = algebra.diagonalise(within, count);
  algebra.multiply(
      {.rows = count, .depth = count, .columns = size}, {.first = within.data(), .stride = count},
      {.first = span.data(), .stride = size}, {.first = products.data(), .stride = size}, false);
  matrix = std::move(products);
  return variances;
}

}  // namespace kvtrie
