#pragma once

#include "codec/predict/near_copy.h"

namespace kvtrie {

NearCopyModel fit_near_copy(const PlaneValues& plane, const PlaneValues& base,
                            Scratch<float>& scratch);

}  // namespace kvtrie
