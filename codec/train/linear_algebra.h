#pragma once

#include <cstddef>
#include <vector>

namespace kvtrie {

// This points to part of a matrix that is stored by rows.
template <class Number>
struct MatrixPart {
  Number* first;
  size_t stride;
  bool transposed = false;
};

struct ProductSize {
  size_t rows;
  size_t depth;
  size_t columns;
};

// This is the rest of what training needs from a BLAS. It lives in the same module as Regression.
class LinearAlgebra {
 public:
  virtual ~LinearAlgebra() = default;

  // Adds a * b to `to` if `add` is set, and else stores it there.
  virtual void multiply(ProductSize size, MatrixPart<const float> a, MatrixPart<const float> b,
                        MatrixPart<float> to, bool add) const = 0;
  // Adds the sums of products of `count` rows to the upper triangle of `products`.
  virtual void add_products(MatrixPart<const float> rows, size_t count, size_t size,
                            float* products) const = 0;
  // Replaces rows of that size, which are no more than that, by orthonormal ones of the same span.
  virtual void orthonormalise(std::vector<float>& rows, size_t size) const = 0;
  // Makes the rows of a symmetric matrix its eigenvectors, and returns their values, largest first.
  virtual std::vector<float> diagonalise(std::vector<float>& matrix, size_t size) const = 0;
  // Returns the upper triangular T for which T' * T is the inverse of `matrix`, which must be
  // positive definite.
  virtual std::vector<double> inverse_root(const std::vector<double>& matrix,
                                           size_t size) const = 0;
};

using GetLinearAlgebra = const LinearAlgebra*(size_t threads);

}  // namespace kvtrie

extern "C" kvtrie::GetLinearAlgebra kvtrie_linear_algebra;
