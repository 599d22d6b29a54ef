#pragma once

#include "codec/block_shape.h"
#include "codec/entropy/side_streams.h"
#include "codec/kernels/targets.h"

namespace kvtrie {

// Nearly all that counting can save on an f16 is in the top four bits of its exponent. With those
// of two values in one byte, Huffman's decoder has half as many symbols (spec, "Paired blocks").

inline bool can_pair(PlaneShape shape) {
  return shape.type == ElementType::kF16 && shape.predictable();
}

void write_paired(ByteView plane, const Kernels& kernels, StreamWriter& out);
void read_paired(StreamReader& in, const Kernels& kernels, ByteSpan plane);

}  // namespace kvtrie
