#pragma once

#include "codec/lossy/lossy_coder.h"

namespace kvtrie::test {

// A basis that knows nothing of any rows, but has every part. It is made with integers, so it is
// the same on any machine. At level 0 its step is 1. With `ages`, it is for refinements.
Basis made_up_basis(size_t planes, uint32_t width, const Frame& frame, uint32_t first_age = 0,
                    size_t ages = 0);
// Returns a wide basis in its place, with three stages and groups that keep about half their tiles.
Basis made_wide(Basis basis);

// With all planes side by side, by row.
std::vector<float> values_of(const BlockShape& shape, ByteView content);
double rms_difference(std::span<const float> a, std::span<const float> b);

}  // namespace kvtrie::test
