#pragma once

#include "codec/train/linear_algebra.h"
#include "codec/train/regression.h"
#include "format/os/library.h"
#include "format/os/module_path.h"

namespace kvtrie {

// These load the trainer's module on first use, and throw if it is missing. Call them before the
// engine is loaded, so that each of the two has its own BLAS.
MakeRegression& load_regression();
const LinearAlgebra& load_linear_algebra(size_t threads);

}  // namespace kvtrie
