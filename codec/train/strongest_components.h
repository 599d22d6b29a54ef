#pragma once

#include "codec/train/linear_algebra.h"

namespace kvtrie {

// Replaces a covariance matrix by rows that are its `count` strongest eigenvectors, and returns
// their variances, the largest first. If those are few of all, it finds them by subspace iteration
// from a random start, and the last of them are then only approximate.
std::vector<float> keep_strongest(std::vector<float>& matrix, size_t size, size_t count,
                                  const LinearAlgebra& algebra);

}  // namespace kvtrie
