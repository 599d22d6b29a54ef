#pragma once

#include <string>
#include <vector>

#include "codec/kernels/forward.h"
#include "codec/kernels/loops.h"
#include "codec/kernels/matrix.h"
#include "codec/kernels/predictor.h"
#include "codec/kernels/range_coder.h"
#include "codec/kernels/strip.h"
#include "codec/kernels/transform.h"

namespace kvtrie {

// Every kernel, for one instruction set. All targets give the same bytes.
struct Kernels {
  std::string target;
  RangeKernels range;
  PredictorKernels predictor;
  LoopKernels loops;
  MatrixKernels matrix;
  StripKernels strip;
  TransformKernels transform;
  ForwardKernels forward;
};

// The targets that this CPU runs, best first; the last is "scalar".
const std::vector<Kernels>& all_kernels();

// The best target, or the one that the environment variable KVTRIE_SIMD names.
const Kernels& default_kernels();

}  // namespace kvtrie
