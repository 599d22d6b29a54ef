#pragma once

#include <span>

#include "codec/predict/plane_model.h"
#include "codec/predict/plane_values.h"

namespace kvtrie {

// Returns for each row the distance to the earlier one that most resembles it across all the
// planes. Rows are compared by the signs of a sample of their centred channels, which needs no
// tokens and finds better rows than tokens do (spec/rationale.md).
Distances find_reference_rows(std::span<const PlaneValues> planes, const Kernels& kernels);

}  // namespace kvtrie
