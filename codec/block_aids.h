#pragma once

#include "codec/bytes.h"

namespace kvtrie {

class LayerHistory;

// Where a segment's rows came from, as far as a predictor cares.
struct RowOrigin {
  uint32_t position = 0;  // of the first row
  bool rotated = false;   // quantised planes have had their Hadamard transform

  bool operator==(const RowOrigin&) const = default;
};

// What a block may be coded against, beyond its own rows. A decoder needs the aids that the encoder
// had, and at most one is given.
struct BlockAids {
  // It has seen the segment's earlier planes, and is shown this block's.
  LayerHistory* history = nullptr;
  // Nearly the same content, of the same shape.
  ByteView base;
};

}  // namespace kvtrie
