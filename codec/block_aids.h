#pragma once

#include <functional>

#include "codec/bytes.h"

namespace kvtrie {

class LayerHistory;

// A RowOrigin tells a predictor what it needs to undo RoPE and the Hadamard transform in a
// segment's rows.
struct RowOrigin {
  uint32_t position = 0;  // of the first row
  bool rotated = false;   // quantised planes have had their Hadamard transform

  bool operator==(const RowOrigin&) const = default;
};

// BlockAids are what a block may be coded against, beyond its own rows. A decoder needs the aids
// that the encoder had.
struct BlockAids {
  // The history runs a profile's predictor. It has seen the segment's earlier planes, and is shown
  // this block's.
  LayerHistory* history = nullptr;
  // The base has nearly the same content as the block, and the same shape.
  ByteView base;
  // This serves a base that depends on the content. The decoder calls it before each plane, with
  // the plane before, and it fills in that plane of the base. It is called once more after the
  // last.
  std::function<void(size_t plane, ByteView before)> extend_base;
};

}  // namespace kvtrie
