#pragma once

#include "codec/train/linear_algebra.h"

namespace kvtrie {

// This is all the dense algebra that the trainer's module needs. A build has one implementation:
// openblas.cpp, which is the faster, or eigen.cpp, which is small enough for a package.
class DenseAlgebra : public LinearAlgebra {
 public:
  // Adds factor * a' * b to `to`. These three are stored by columns.
  virtual void add_transposed_product(ProductSize size, double factor, MatrixPart<const double> a,
                                      MatrixPart<const double> b, MatrixPart<double> to) const = 0;
  // Replaces the lower triangle of a matrix that is stored by columns by its Cholesky factor, and
  // leaves the rest. Returns false if the matrix is not positive definite.
  virtual bool factorise(double* matrix, size_t size) const = 0;
};

const DenseAlgebra& dense_algebra();

}  // namespace kvtrie
