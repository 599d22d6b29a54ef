#pragma once

#include "codec/train/linear_algebra.h"

namespace kvtrie {

// These do on one thread what DenseAlgebra describes. Those that return false have failed to
// converge, or were given a matrix that is not positive definite.
struct EigenRoutines {
  void (*multiply)(ProductSize size, MatrixPart<const float> a, MatrixPart<const float> b,
                   MatrixPart<float> to, bool add);
  void (*add_transposed_product)(ProductSize size, double factor, MatrixPart<const double> a,
                                 MatrixPart<const double> b, MatrixPart<double> to);
  void (*orthonormalise)(float* rows, size_t count, size_t size);
  bool (*diagonalise)(float* matrix, size_t size, float* values);
  bool (*factorise)(double* matrix, size_t size);
  bool (*inverse_root)(double* matrix, size_t size);
};

// eigen_routines.cpp is compiled once for each of these. The second exists only on x86-64.
EigenRoutines baseline_routines();
EigenRoutines avx2_routines();

}  // namespace kvtrie
