#pragma once

// kernels/ holds the codecs' hot loops. A **target** is an instruction set, and a Kernels is a
// table of pointers to every loop as compiled for one target. Callers see plain functions, and only
// this folder includes Highway.
//
//   range_coder.h  codes rows with interleaved rANS;
//   predictor.h    predicts a row from two earlier ones;
//   quick.h        predicts and codes a row in one pass, with no range coding;
//   loops.h        has small loops for fitting, and for converting element types;
//   matrix.h       has the matrix products of predictors and bases;
//   strip.h        has the other steps of profiled blocks, such as RoPE and the Hadamard transform;
//   transform.h    has the other steps of the lossy codec's transform;
//   coefficients.h predicts and quantises its rows;
//   band_coder.h   codes their codes with interleaved rANS;
//   state.h        has the loops that code recurrent states;
//   forward.h      has the loops of the portable forward pass.
//
// Each has a *_simd.cpp, which is compiled for every SIMD target, and a **scalar twin** in
// *_scalar.cpp. All targets must give the same bytes, since one machine decodes what another
// encoded. So no result may depend on the vector width. Kernels never throw.

#include <string>
#include <vector>

#include "codec/kernels/band_coder.h"
#include "codec/kernels/coefficients.h"
#include "codec/kernels/forward.h"
#include "codec/kernels/loops.h"
#include "codec/kernels/matrix.h"
#include "codec/kernels/predictor.h"
#include "codec/kernels/quick.h"
#include "codec/kernels/range_coder.h"
#include "codec/kernels/state.h"
#include "codec/kernels/strip.h"
#include "codec/kernels/transform.h"

namespace kvtrie {

// This table has every kernel for one instruction set.
struct Kernels {
  std::string target;
  RangeKernels range;
  PredictorKernels predictor;
  QuickKernels quick;
  LoopKernels loops;
  MatrixKernels matrix;
  StripKernels strip;
  TransformKernels transform;
  CoefficientKernels coefficients;
  BandKernels band;
  StateKernels state;
  ForwardKernels forward;
};

// Returns the targets that this CPU runs, best first; the last is "scalar".
const std::vector<Kernels>& all_kernels();

// Returns the best target, or the one that the environment variable KVTRIE_SIMD names.
const Kernels& default_kernels();

}  // namespace kvtrie
